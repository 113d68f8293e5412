"""The llm-comply suite, in each of the proxy's four dialects, against a provider that speaks only chat."""

import json

import pytest

from tests.real.programs import CLIENTS, output_of, running_proxy
from tests.real.strict.chat import Compatible
from tests.real.strict.provider import Call, Turn

KEY = "the-key-that-clients-send"
MODEL = "like-gpt-5-and-claude-3-5"  # the suite skips its tests of reasoning for other names
FORMATS = {
    "openai-chat": ("/v1", []),
    "open-responses": ("/v1", []),
    "anthropic": ("/v1", ["--auth-header", "x-api-key", "--no-bearer", "--header", "anthropic-version:2023-06-01"]),
    "google-genai": ("", ["--auth-header", "x-goog-api-key", "--no-bearer"]),
}
# The suite's table of events misspells these two names.
MISSING_EVENTS = ["response.reasoning_summary_text.delta", "response.reasoning_summary_text.done"]
FALSE_ALARMS = {f"unknown SSE event type: {name}" for name in MISSING_EVENTS}


def answer(conversation):
    if "get_weather" in conversation.tools:
        return Turn("I must look it up.", calls=[Call("get_weather", {"location": "San Francisco"})])
    return Turn("A short answer will do.", "Hello there, Alice.")


@pytest.mark.parametrize(
    ("dialect", "count"), [("openai-chat", 9), ("open-responses", 13), ("anthropic", 9), ("google-genai", 9)]
)
async def test_llm_comply(dialect, count, tmp_path):
    path, options = FORMATS[dialect]
    async with (
        Compatible(answer) as provider,
        running_proxy(
            tmp_path, PROXY_API_KEY=KEY, ROTATOR_ALIASES=json.dumps({MODEL: [provider.target]}), **provider.variables
        ) as proxy,
    ):
        options = [*options, "--format", dialect, "--base-url", proxy.root + path, "--api-key", KEY]
        options += ["--model", MODEL, "--json"]
        report = json.loads(await output_of(CLIENTS / "llm-comply/bin/llm-comply", *options, statuses=(0, 1)))
    errors = {result["id"]: set(result.get("errors") or []) - FALSE_ALARMS for result in report["results"]}
    assert len(errors) == count
    assert {test: found for test, found in errors.items() if found} == {}  # a skipped test has an error too


def test_the_events_that_the_suite_does_not_know_are_in_its_own_specification():
    specification = next(CLIENTS.glob("llm-comply/lib/*/site-packages/llm_comply/specs/openresponses.json"))
    schemas = json.loads(specification.read_text())["components"]["schemas"]
    for name, stage in zip(MISSING_EVENTS, ("Delta", "Done"), strict=True):
        assert schemas[f"ResponseReasoningSummary{stage}StreamingEvent"]["properties"]["type"]["enum"] == [name]
