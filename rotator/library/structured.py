"""Lets a Pydantic class be given as a `response_format`."""

import re
from functools import cached_property
from typing import Any, TypeGuard

from pydantic import BaseModel

from rotator.library.objects import Completion, Message

_SCHEMA_MAPS = ("properties", "$defs")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")


class ParsedMessage(Message):
    """A message whose content can be parsed as a Pydantic class.

    `parsed` is an attribute and not a dictionary key, so it is not sent when the message is reused in a request.
    """

    shape: type[BaseModel]

    @cached_property
    def parsed(self) -> Any:
        """The content as an instance of the class, or None if there is no content.

        pydantic.ValidationError is raised here and not by the call, so that the caller keeps a reply that was paid
        for.
        """
        return self.shape.model_validate_json(self.content) if self.content else None


def is_pydantic_class(response_format: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(response_format, type) and issubclass(response_format, BaseModel)


def response_format(shape: type[BaseModel]) -> dict[str, Any]:
    schema, name = shape.model_json_schema(), re.sub(r"[^A-Za-z0-9_-]", "_", shape.__name__)[:64]
    if "$ref" in schema:  # a recursive class gives a reference, but the top level must be an object
        reference = schema.pop("$ref")
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    return {"type": "json_schema", "json_schema": {"name": name, "schema": _strict(schema), "strict": True}}


def add_parsed(completion: Completion, shape: type[BaseModel]) -> None:
    for choice in completion.choices:
        choice["message"] = message = ParsedMessage(choice.message)
        vars(message)["shape"] = shape  # plain assignment would add a dictionary key instead


def _strict(schema: Any) -> Any:
    """Returns the schema in OpenAI's strict form: all properties required, no others, and nothing beside a `$ref`."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema and len(schema) > 1:
        # Wrap the reference, since inlining it would never end for a recursive class.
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
