"""Option declarations, and the conversion of command-line, config and Python values to their types.

An option is one field of an `Options` class. The commands, `--help`, the Python API, the batch fingerprint and
metrics.json all take it from there.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Self, get_args, get_origin, get_type_hints

from fire.parser import DefaultParseValue
from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, TypeAdapter
from pydantic.types import AllowInfNan

from ctreg.errors import InputError


@dataclass(frozen=True)
class Verbatim:
    """A user's value that MONAI's config parser must not see, since it would interpret @, $, % and # in it."""

    value: object


def declare_option(default: object, help: str, parse: Callable[[Any], object] | None = None) -> Any:
    """Return the dataclass field of an option.

    Args:
        default: the value when neither a config nor the user sets one.
        help: the text that `--help` prints.
        parse: converts the user's value; by default the field's annotation selects the conversion.
    """
    return field(default_factory=lambda: default, metadata={"default": default, "help": help, "parse": parse})


def to_absolute_path(path: object) -> Path:
    """Return `path` as an absolute path, since ITK's loader changes the working directory under other threads."""
    return Path(str(path)).expanduser().absolute()


def to_text(value: object) -> str:
    """Return `value` as text. A list becomes comma-separated, as on the command line."""
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def create_choice_parser(option_name: str, *choices: str) -> Callable[[object], str]:
    """Return a parser for the option `option_name` that accepts one of `choices`, in any letter case."""

    def parse_choice(value: object) -> str:
        if (choice := str(value).lower()) not in choices:
            raise InputError(f"--{option_name} must be {' or '.join(choices)}, not {value}")
        return choice

    return parse_choice


def _parse_literal(value: object) -> object:
    return DefaultParseValue(value) if isinstance(value, str) else value


def _parse_list(value: object) -> object:
    literal = _parse_literal(value)
    return literal if isinstance(literal, Iterable) else [literal]


_THROUGH_TEXT = BeforeValidator(lambda value: float(str(value)))
"""Accepts 1e2 for an integer, and rejects a boolean."""
_Integer = Annotated[NonNegativeInt, _THROUGH_TEXT]

_VALUE_TYPES: dict[type, tuple[Any, str]] = {
    Path: (Annotated[Path, BeforeValidator(to_absolute_path)], "a path"),
    str: (Annotated[str, BeforeValidator(to_text)], "a text"),
    bool: (Annotated[bool, BeforeValidator(str)], "True or False"),
    int: (_Integer, "a whole number that is not negative"),
    float: (Annotated[NonNegativeFloat, AllowInfNan(False), _THROUGH_TEXT], "a number that is not negative"),
    list: (Annotated[list[_Integer], BeforeValidator(_parse_list)], 'a list of whole numbers, such as "[1, 2]"'),
    dict: (
        Annotated[dict[Annotated[str, BeforeValidator(str)], _Integer], BeforeValidator(_parse_literal)],
        "names with whole numbers, such as \"{'liver': 6}\"",
    ),
}
"""For each type of option: how pydantic validates a value, and how an error message describes it."""


@cache
def _get_validator(value_type: type) -> Callable[[object], object]:
    return TypeAdapter(_VALUE_TYPES[value_type][0]).validate_python


def _parse_value(option: Field, annotation: Any, value: object) -> object:
    """Convert `value` to the first type of `annotation`. An instance of a further type, such as a volume, is kept."""
    value = value.value if isinstance(value, Verbatim) else value
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    value_type, *further_types = (get_origin(member) or member for member in members)
    description = _VALUE_TYPES[value_type][1]
    if isinstance(value, tuple(member for member in further_types if member not in _VALUE_TYPES)):
        return value
    if NoneType in further_types and value_type not in (Path, str) and str(value).lower() in ("none", "null"):
        return None
    if value_type is bool and value == "":  # A flag without a value.
        return True
    if value is None or value == "":
        raise InputError(f"--{option.name} needs {description}")
    try:
        return (option.metadata["parse"] or _get_validator(value_type))(value)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"--{option.name} must be {description}, not {value}") from None


def reject_unknown_options(names: Iterable[str], known_names: Collection[str]) -> None:
    """Raise an `InputError`, which suggests the nearest match, for the first of `names` not in `known_names`."""
    for name in names:
        if name not in known_names:
            hint = "".join(f"; did you mean --{match}?" for match in get_close_matches(name, known_names, n=1))
            raise InputError(f"there is no option --{name}{hint}")


def _to_json_value(value: object) -> object:
    if isinstance(value, bool | int | float | str | list | Mapping | None):
        return value
    return str(value) if isinstance(value, Path) else "in memory"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated settings of a run.

    Attributes:
        excluded_options: inherited options that users cannot set in this run.
        pipeline_options: options that configure the pipeline and not a case, which the runs that load the pipeline's
            config take from it.
    """

    excluded_options: ClassVar[Collection[str]] = ()
    pipeline_options: ClassVar[Collection[str]] = ()

    @classmethod
    def get_declared_fields(cls) -> dict[str, Field]:
        """Return the options that users can set, by name."""
        return {option.name: option for option in fields(cls) if option.name not in cls.excluded_options}

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, and the defaults of the options that they omit."""
        defaults = {name: option.metadata["default"] for name, option in cls.get_declared_fields().items()}
        return cls().with_values(**{**defaults, **values})

    def with_values(self, **values: object) -> Self:
        """Return a copy with the options in `values` set, each from a text or a Python value."""
        options, annotations = self.get_declared_fields(), get_type_hints(type(self))
        reject_unknown_options(values, options)
        parsed: dict[str, Any] = {
            name: _parse_value(options[name], annotations[name], value) for name, value in values.items()
        }
        return replace(self, **parsed)

    def get_identifying_options(self) -> list[str]:
        """Return the names of the options that hold a path or a text, which may identify a patient."""
        return [option.name for option in fields(self) if isinstance(getattr(self, option.name), Path | str)]

    def to_json_values(self, excluded_names: Collection[str] = ()) -> dict[str, Any]:
        """Return the options as JSON values by name, except those in `excluded_names`."""
        values = {
            option.name: getattr(self, option.name) for option in fields(self) if option.name not in excluded_names
        }
        return {
            name: _to_json_value(value)
            for name, value in values.items()
            if value is not None or name not in self.excluded_options
        }
