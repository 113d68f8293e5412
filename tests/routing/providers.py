"""Scripted providers that list models in their own shapes, and run out of quota in their own words."""

from tests.provider import error, reply


def gemini_model(name, context=1_048_576, methods=("generateContent", "countTokens")):
    limits = {"inputTokenLimit": context, "outputTokenLimit": 65_536}
    return {"name": f"models/{name}", "version": "001", **limits, "supportedGenerationMethods": list(methods)}


def openai_model(name, created=1_750_000_000, **fields):
    return {"id": name, "object": "model", "created": created, "owned_by": "system", **fields}


def groq_model(name, context=131_072, **fields):
    return openai_model(name, **{"active": True, "context_window": context, "max_completion_tokens": 32_768} | fields)


def mistral_model(name, chats=True, **fields):
    capabilities = {"completion_chat": chats, "function_calling": chats, "vision": False, "fine_tuning": False}
    return openai_model(name, **{"capabilities": capabilities, "max_context_length": 131_072, "type": "base"} | fields)


def openrouter_model(
    name, dollars=0, created=1, context=131_072, inputs=("text",), takes=("tools",), outputs=("text",)
):
    """`dollars` is the price of a million tokens of output."""
    return {
        "id": name,
        "created": created,
        "context_length": context,
        "architecture": {"input_modalities": list(inputs), "output_modalities": list(outputs), "tokenizer": "Other"},
        "pricing": {"prompt": f"{dollars / 5e6:.10f}", "completion": f"{dollars / 1e6:.10f}"},
        "top_provider": {"context_length": context, "max_completion_tokens": None, "is_moderated": False},
        "supported_parameters": ["max_tokens", "temperature", *takes],
        "expiration_date": None,
    }


def anthropic_model(name, created="2026-09-01T00:00:00Z", **fields):
    limits = {"max_input_tokens": 200_000, "max_tokens": 64_000}
    row = {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return row | limits | fields


FLASH, OSS = "gemini-3.8-flash", "openai/gpt-oss-120b"
LISTS = {
    "gemini": [
        gemini_model("gemini-embedding-001", 2048, ["embedContent"]),
        gemini_model("gemini-3.1-pro-preview"),
        gemini_model("gemini-3.8-flash-preview-tts"),
        gemini_model("gemini-2.5-flash"),
        gemini_model(FLASH),
    ],
    "groq": [groq_model("whisper-large-v3", 448), groq_model("meta-llama/llama-guard-4-12b"), groq_model(OSS)],
    "cerebras": [openai_model("gpt-oss-120b", 0)],
    "anthropic": [anthropic_model("claude-opus-5-5"), anthropic_model("claude-sonnet-5-5")],
}
_BASES = {"gemini": "/v1beta/openai"}

_VIOLATION = {"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier", "quotaValue": "20"}
_DETAILS = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [_VIOLATION]}]
DAY_SPENT = {
    "gemini": error(429, "You exceeded your current quota.", code=429, details=_DETAILS),
    "openrouter": error(429, "Rate limit exceeded: free-models-per-day. Add 10 credits to unlock more.", code=429),
}
_GROQS = "Rate limit reached on requests per day (RPD): Limit 1000, Used 1000, Requested 1. Please try again in 4h36m."
_TOO_LARGE = "Request too large for model on tokens per minute (TPM): Limit 8000, Requested 20000, please reduce."
TOO_LARGE = error(413, _TOO_LARGE, code="rate_limit_exceeded")


class Pool:
    """Several providers behind one loopback server. Each has one key, which is its name."""

    def __init__(self, provider, lists):
        self._provider, self.lists = provider, lists
        self.steps = {}  # by provider/model or provider: what it does in place of answering
        self.list_steps = {}  # likewise, by provider, in place of listing
        self.called = []  # each call to a model, as provider/model
        self.bodies = []
        provider.script["*"] = self._step

    @property
    def variables(self):
        found = {"MOCK_API_BASE": ""}
        for name in self.lists:
            found[f"{name.upper()}_API_KEY"] = name
            found[f"{name.upper()}_API_BASE"] = self._provider.root + _BASES.get(name, "/v1")
        return found

    def spend(self, *names):
        self.steps |= {name: DAY_SPENT.get(name.partition("/")[0], error(429, _GROQS)) for name in names}

    async def _step(self, call):
        if call.path.endswith("/models"):
            field = "models" if call.path == "/v1beta/models" else "data"
            return await self.list_steps.get(call.key, reply({field: self.lists[call.key]}))(call)
        model = call.body.get("model") or call.path.partition("/models/")[2].rpartition(":")[0]
        self.called.append(name := f"{call.key}/{model}")
        self.bodies.append(call.body)
        step = self.steps.get(name) or self.steps.get(call.key)
        return await step(call) if step else None
