"""The base class of all result records."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

type JsonObject = dict[str, Any]


def declare_json_key(key: str) -> Any:
    """Return the `Annotated` metadata of a field whose JSON key is `key` rather than its attribute name."""
    return Field(alias=key)


class Record(BaseModel):
    """An immutable, validated part of a JSON output.

    A field that was never set reads as its default and has no key in the JSON. A field that was set to None is `null`.
    So an absent key means "does not apply", and `null` means "could not be measured"; `has_field` tells them apart.
    Validators and serializers are built on first use, which keeps them out of the start-up time.
    """

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        extra="forbid",
        validate_by_name=True,
        validate_by_alias=True,
        ser_json_inf_nan="constants",
    )

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Validate the parsed JSON object `content`, ignoring keys that this release does not know."""
        return cls.model_validate(content, extra="ignore", by_name=False)

    def to_json(self) -> JsonObject:
        """Return the fields that were set as a new dictionary of JSON values, under their JSON keys."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def has_field(self, name: str) -> bool:
        """Return whether the attribute `name` was set, even if to None."""
        if name not in type(self).model_fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return name in self.model_fields_set

    def get_fields(self) -> dict[str, Any]:
        """Return the fields that were set, by attribute name, as keyword arguments for a record that includes them."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy in which the attributes named in `changes` are set."""
        return type(self)(**(self.get_fields() | changes))
