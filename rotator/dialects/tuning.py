"""Lists the tuning fields, which may be dropped. Any other field reaches the provider, or the request is refused.

A field is listed only if dropping it changes neither the question nor how the prompt is handled. So nothing here
chooses where a prompt goes, what is kept of it or how it is screened, and nothing refers to stored state.
"""

from collections.abc import Callable
from typing import Any

from rotator.dialects.fields import as_dict, camel_case, dicts_in

_SAMPLING = """temperature top_p top_k top_a min_p typical_p seed random_seed frequency_penalty presence_penalty
    repetition_penalty repeat_penalty repeat_last_n length_penalty logit_bias min_tokens best_of do_sample mirostat
    mirostat_eta mirostat_tau stop stop_sequences parallel_tool_calls verbosity media_resolution"""
_REASONING = """reasoning reasoning_effort reasoning_format include_reasoning thinking thinking_config thinking_budget
    enable_thinking disable_reasoning clear_thinking effort summary generate_summary task_budget
    chat_template_kwargs"""
_REPORTING = "stream_options usage include logprobs top_logprobs response_logprobs diagnostics"
_LABELS = "user safety_identifier metadata client_metadata labels session_id"
_SPEED = """service_tier speed prediction background server_timeout_minutes keep_alive cache_control cache_prompt
    prompt_cache_key prompt_cache_options context_management truncation"""
_ALWAYS = frozenset(map(camel_case, f"{_SAMPLING} {_REASONING} {_REPORTING} {_LABELS} {_SPEED}".split()))


def _blocks_nothing(settings: Any) -> bool:
    thresholds = [setting.get("threshold") for setting in dicts_in(settings)]
    return bool(thresholds) and all(threshold in ("BLOCK_NONE", "OFF") for threshold in thresholds)


# These may be dropped only if their value grants a permission, such as to store the reply. Without the field, the
# provider only does less than it was allowed to.
_BY_VALUE: dict[str, Callable[[Any], bool]] = {
    "store": lambda value: value is True,
    "promptCacheRetention": lambda value: value == "24h",
    "safetySettings": _blocks_nothing,
    "thread": lambda value: as_dict(value).get("type") == "create",
    "resumption": lambda value: isinstance(value, dict) and not value.get("token"),
}


def only_tunes(field: str, value: Any) -> bool:
    """Returns whether the field, named in snake_case or camelCase, may be dropped when it has this value."""
    name = camel_case(field)
    return value is None or name in _ALWAYS or (name in _BY_VALUE and _BY_VALUE[name](value))
