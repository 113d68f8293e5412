"""What the library returns: plain dictionaries whose fields can also be read as attributes."""

from typing import Any

# Providers leave these out where OpenAI's SDK reads them as None.
_OPTIONAL = frozenset(
    {"content", "role", "tool_calls", "function_call", "function", "refusal", "reasoning", "reasoning_content"}
    | {"finish_reason", "logprobs", "usage", "id", "name", "arguments", "type", "system_fingerprint"}
    | {"prompt_tokens_details", "completion_tokens_details", "annotations", "audio"}
)


class Fields(dict[str, Any]):
    """A JSON object that reads like one of the OpenAI SDK's."""

    def __getattr__(self, name: str) -> Any:
        if name not in self and name not in _OPTIONAL:
            raise AttributeError(name)
        return self.get(name)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return dict(self)


def wrap(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields({name: wrap(item) for name, item in value.items()})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [wrap(item) for item in value]
    return value
