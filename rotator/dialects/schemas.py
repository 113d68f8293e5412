"""Adapts JSON schemas to what each provider's constrained decoding accepts. No schema is changed in place."""

from collections.abc import Callable
from typing import Any

import orjson

from rotator.dialects.fields import as_dict, camel_case, dicts_in
from rotator.dialects.form import Json
from rotator.errors import BadRequestError

MAX_SCHEMA_DEPTH = 100
_NAMED_SCHEMAS = frozenset({"properties", "$defs", "definitions", "defs", "patternProperties"})
_NESTED_SCHEMAS = frozenset({"items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "additionalProperties"})
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems")
_COMBINERS = frozenset({"oneOf", "anyOf", "allOf"})
_NOT_STRICT = frozenset({"oneOf", "allOf", "not", "if", "patternProperties", "propertyNames", "uniqueItems"})


def _rewrite(schema: Any, change: Callable[[Json], Json], depth: int = 0) -> Any:
    """Apply `change` to a copy of a schema and of each schema within it. Defaults and examples are not schemas."""
    if depth > MAX_SCHEMA_DEPTH:
        raise BadRequestError(f"A schema in the request is nested more than {MAX_SCHEMA_DEPTH} deep.")
    if isinstance(schema, list):
        return [_rewrite(item, change, depth + 1) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = change(dict(schema))
    for keyword, value in node.items():
        if keyword in _NESTED_SCHEMAS:
            node[keyword] = _rewrite(value, change, depth + 1)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            node[keyword] = {name: _rewrite(item, change, depth + 1) for name, item in value.items()}
    return node


def _is_object(node: Json) -> bool:
    return node.get("type") == "object" or "properties" in node


def parameters(schema: Json | None) -> Json:
    """Returns a tool's schema in the form that every provider takes: an object with properties, and no `$schema`."""
    fitted = {"type": "object", "properties": {}, **(schema or {})}
    fitted.pop("$schema", None)
    return fitted if _COMBINERS.isdisjoint(fitted) else _flattened(fitted)


def _flattened(schema: Json) -> Json:
    """Merges the properties of a top-level oneOf, anyOf or allOf, and moves the rule into the description.

    Anthropic and OpenAI refuse those keywords at the top level.
    """
    rule = {keyword: value for keyword, value in schema.items() if keyword in _COMBINERS}
    properties: Json = {}
    for branches in rule.values():
        for branch in dicts_in(branches):
            properties |= as_dict(branch.get("properties"))
    return {keyword: value for keyword, value in schema.items() if keyword not in rule} | {
        "properties": properties | as_dict(schema["properties"]),
        "description": _described(schema, rule),
    }


def _described(schema: Json, keywords: Json) -> str:
    return f"{schema.get('description', '')} {orjson.dumps(keywords).decode()}".strip()


def is_strict(schema: Json) -> bool:
    """Returns whether OpenAI's strict mode accepts the schema as it is.

    A schema is never converted, because that would make its optional properties required.
    """
    faults = []

    def inspect(node: Json) -> Json:
        if not _NOT_STRICT.isdisjoint(node):
            faults.append(node)
        elif _is_object(node):
            needed = node["required"] if isinstance(node.get("required"), list) else []
            optional = as_dict(node.get("properties")).keys() - set(map(str, needed))
            if optional or node.get("additionalProperties") is not False:
                faults.append(node)
        return node

    _rewrite(schema, inspect)
    return _is_object(schema) and not faults


def for_anthropic(schema: Json) -> Json | None:
    """Returns the schema with its objects closed, and the bounds that Anthropic refuses moved into descriptions.

    Returns None if an object allows arbitrary keys, since closing it would forbid its content.
    """
    open_objects = []

    def change(node: Json) -> Json:
        node.pop("$schema", None)
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if _is_object(node):
            if node.get("additionalProperties", "properties" not in node) is not False:
                open_objects.append(node)
            node["additionalProperties"] = False
        if bounds := {keyword: node.pop(keyword) for keyword in (*_COUNTS, *_BOUNDS, "oneOf") if keyword in node}:
            node["description"] = _described(node, bounds)
        return node

    fitted: Json = _rewrite(schema, change)
    return None if open_objects else fitted


def from_openapi(schema: Json) -> Json:
    """Converts Gemini's own Schema type to JSON Schema."""

    def change(node: Json) -> Json:
        node = {camel_case(keyword): value for keyword, value in node.items() if value is not None}
        node.pop("propertyOrdering", None)
        kind = str(node.pop("type", "type_unspecified")).lower()
        nullable = node.pop("nullable", False)
        if kind != "type_unspecified":
            node["type"] = [kind, "null"] if nullable else kind
        for keyword in _COUNTS:  # 64-bit numbers are strings in Google's JSON
            if isinstance(count := node.get(keyword), str) and count.isdecimal() and len(count) < 19:
                node[keyword] = int(count)
        return node

    converted: Json = _rewrite(schema, change)
    return converted
