"""Loading a bundle's configs, and building their components.

Two things are added to MONAI's config syntax. `options` collects the top-level settings into a validated `Options`
object. `base_config` names a file in the same directory whose entries the config inherits, so that a bundle's pipeline
is written once. In such a config, the placeholder `{_base_: ID, key: value}` is the base's entry ID with `key`
overridden.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from pydoc import locate
from typing import Any, TypeGuard, cast

from monai.bundle import ConfigParser

from ctreg.errors import InputError, find_input_error, wrap_read_errors
from ctreg.options import Options, Verbatim, reject_unknown_options, to_absolute_path

BASE_KEY = "base_config"
PLACEHOLDER_KEY = "_base_"
Config = dict[str, Any]


def find_config_files(bundle_root: Path, names: Sequence[str | Path]) -> list[Path]:
    """Return the file for each of `names`: the stem of a config in `bundle_root`, or a YAML or JSON file's path."""
    paths = []
    for name in map(str, names):
        is_path = name.lower().endswith((".yaml", ".yml", ".json"))
        path = to_absolute_path(name) if is_path else bundle_root / "configs" / f"{name}.yaml"
        if not path.is_file():
            raise InputError(f"there is no config {name} in {path.parent}")
        paths.append(path)
    return paths


def find_calling_instance[Instance](instance_type: type[Instance]) -> Instance:
    """Return the innermost `instance_type` whose method is on the call stack.

    MONAI passes a component only the entries that it names, and neither its parser nor its config's directory.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(instance := frame.f_locals.get("self"), instance_type):
            return instance
        frame = frame.f_back
    raise RuntimeError(f"this component must be built by MONAI's {instance_type.__name__}")


def get_options_class(config: Config) -> type[Options]:
    """Return the class that declares the options of `config`."""
    return cast(type[Options], locate(config["options"]["options_class"]))


def read_options(options_class: str, overrides: Mapping[str, object] | None = None) -> Options:
    """Collect the options of the config that is being parsed.

    Args:
        options_class: the dotted name of the `Options` class.
        overrides: values that replace the config's.
    """
    parser, declaring_class = find_calling_instance(ConfigParser), cast(type[Options], locate(options_class))
    values = {}
    for name in declaring_class.get_declared_fields():
        if overrides and name in overrides:
            values[name] = overrides[name]
        elif name in parser.get():
            values[name] = parser.get_parsed_content(name)
    return declaring_class.from_values(values)


def _is_placeholder(entry: object) -> TypeGuard[Config]:
    return isinstance(entry, dict) and PLACEHOLDER_KEY in entry


def _is_unchanged(entry: object, entry_id: str) -> bool:
    """Return whether `entry` is the placeholder of `entry_id`, with no override at any depth."""
    return _is_placeholder(entry) and all(
        value == entry_id if key == PLACEHOLDER_KEY else _is_unchanged(value, f"{entry_id}::{key}")
        for key, value in entry.items()
    )


def _resolve_placeholders(entry: object, base: ConfigParser) -> object:
    """Replace each placeholder in `entry` by the entry of `base` that it names, with the overrides that it holds."""
    if isinstance(entry, dict) and not _is_placeholder(entry):
        return {key: _resolve_placeholders(value, base) for key, value in entry.items()}
    if not _is_placeholder(entry):
        return entry
    base_id = entry[PLACEHOLDER_KEY]
    overrides = {
        key: _resolve_placeholders(value, base)
        for key, value in entry.items()
        if key != PLACEHOLDER_KEY and not _is_unchanged(value, f"{base_id}::{key}")
    }
    try:
        resolved = ConfigParser(deepcopy(base[base_id]))
        resolved.update(overrides)
    except LookupError, TypeError, ValueError:
        raise InputError(f"cannot override {base_id}: the {BASE_KEY} has no such entry") from None
    return resolved.get()


def include_base_config(config: Config, directory: Path) -> Config:
    """Return `config` with the entries of its `base_config` in `directory`, or itself if it names none.

    Of the base's options, it inherits only the `pipeline_options`: not the input files, for example.
    """
    if BASE_KEY not in config:
        return config
    with wrap_read_errors(path := directory / config[BASE_KEY]):
        base = ConfigParser.load_config_file(path)
    base_class, options = get_options_class(base), get_options_class(config).get_declared_fields()
    dropped = base_class.get_declared_fields().keys() - (options.keys() & set(base_class.pipeline_options))
    inherited = {key: value for key, value in base.items() if key not in dropped}
    base_parser = ConfigParser(inherited)
    return inherited | {
        key: _resolve_placeholders(value, base_parser)
        for key, value in config.items()
        if key != BASE_KEY and not _is_unchanged(value, key)
    }


def create_component_factory(component_id: str) -> Callable[[Options], Any]:
    """Return a function that builds the entry `component_id` of the config being parsed, for any `Options`."""
    config = find_calling_instance(ConfigParser).get()
    return lambda options: ConfigParser(config | {"options": options}).get_parsed_content(component_id)


def load_config(paths: Sequence[Path]) -> Config:
    """Return the config in the first of `paths` with its base, and with the others applied as overlays."""
    parser = ConfigParser({})
    for path in paths:
        with wrap_read_errors(path):
            entries = ConfigParser.load_config_file(path)
            if BASE_KEY in entries:
                entries = include_base_config(entries, path.parent)
            parser.update(entries)
    return parser.get()


def build_component(paths: Sequence[Path], component_id: str, settings: Mapping[str, object]) -> Any:
    """Build one entry of a config, without MONAI's runner and without reading the command line.

    Args:
        paths: the config and its overlays.
        component_id: the entry, such as `registrar` or `train::trainer`.
        settings: values of options, or of other entries such as `fine_levels`.

    Raises:
        InputError: if a setting is unknown or invalid.
    """
    parser = ConfigParser(load_config(paths))
    options = get_options_class(parser.get()).get_declared_fields()
    reject_unknown_options([name.partition("::")[0] for name in settings], [*parser.get(), *options])
    parser["options::_target_"] = f"{read_options.__module__}.{read_options.__name__}"
    for name, value in settings.items():
        try:
            parser[name] = Verbatim(value) if name in options and value is not None else value
        except KeyError, ValueError:
            raise InputError(f"there is no option --{name}") from None
    try:
        return parser.get_parsed_content(component_id)
    except RuntimeError as error:
        if (cause := find_input_error(error)) is None:
            raise
        raise InputError(str(cause)) from None
