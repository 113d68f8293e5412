"""A Pydantic class as a `response_format`."""

import re
from functools import cached_property
from typing import Any, TypeGuard

from pydantic import BaseModel

from rotator.library.objects import Completion, Message

_SCHEMA_MAPS = ("properties", "$defs")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")


class ParsedMessage(Message):
    """A message that knows which class its content should fit. `parsed` is no field, so it is never sent back."""

    shape: type[BaseModel]

    @cached_property
    def parsed(self) -> Any:
        """Raises pydantic.ValidationError here and not in the call, so that a reply that was paid for is kept."""
        return self.shape.model_validate_json(self.content) if self.content else None


def is_shape(response_format: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(response_format, type) and issubclass(response_format, BaseModel)


def response_format(shape: type[BaseModel]) -> dict[str, Any]:
    schema, name = shape.model_json_schema(), re.sub(r"[^A-Za-z0-9_-]", "_", shape.__name__)[:64]
    if "$ref" in schema:  # as for a class that holds itself; the top must be an object
        reference = schema.pop("$ref")
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    return {"type": "json_schema", "json_schema": {"name": name, "schema": _strict(schema), "strict": True}}


def add_parsed(completion: Completion, shape: type[BaseModel]) -> None:
    for choice in completion.choices:
        choice["message"] = message = ParsedMessage(choice.message)
        vars(message)["shape"] = shape  # an attribute, where setting one would make a field


def _strict(schema: Any) -> Any:
    """OpenAI's strict mode wants every property required, no others allowed, and nothing beside a reference."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema and len(schema) > 1:
        # A copy in its place would never end for a class that holds itself.
        beside = {name: value for name, value in schema.items() if name not in ("$ref", "default")}
        return beside | {"anyOf": [{"$ref": schema["$ref"]}]}
    strict = {name: value for name, value in schema.items() if name != "default" or value is not None}
    for keyword in strict.keys() & _SCHEMA_MAPS:
        strict[keyword] = {name: _strict(part) for name, part in strict[keyword].items()}
    for keyword in strict.keys() & _SCHEMA_LISTS:
        strict[keyword] = [_strict(part) for part in strict[keyword]]
    if "items" in strict:
        strict["items"] = _strict(strict["items"])
    if "properties" in strict:
        strict |= {"required": list(strict["properties"]), "additionalProperties": False}
    return strict
