"""Rules that OpenAI's two wires share."""

from tests.real.strict.provider import matches, require

GPT_5_EFFORTS = ("minimal", "low", "medium", "high")


def check_gpt_5(body, effort, cap):
    for name in ("temperature", "top_p"):
        message = f"Unsupported parameter: '{name}' is not supported with this model."
        require(body.get(name) in (None, 1), message, param=name, code="unsupported_parameter")
    message = f"Unsupported value: '{effort}' is not supported with the 'gpt-5' model."
    require(effort in (None, *GPT_5_EFFORTS), message, param="reasoning.effort", code="unsupported_value")
    require((cap or 0) <= 128_000, "This model supports at most 128000 completion tokens.")


def check_function(function, strict):
    name, schema = function["name"], function.get("parameters") or {"type": "object"}
    require(matches(r"[\w-]{1,64}", name), f"Invalid function name '{name}': string does not match pattern.")
    require(schema.get("type") == "object", f"Invalid schema for function '{name}': must be of type 'object'.")
    if strict:
        closed = schema.get("additionalProperties") is False
        complete = set(schema.get("required", [])) == set(schema.get("properties", {}))
        require(closed and complete, f"Invalid schema for function '{name}': every property must be required.")


def image_data(url):
    require(url.startswith(("data:image/", "http")), "Invalid image URL.", code="invalid_value")
    return url.partition(";base64,")[2]
