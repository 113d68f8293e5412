"""A prompt that is refused for its content is sent once, and comes back in a form that agents do not retry."""

import json

import pytest

from tests.harness import HI, events_of
from tests.provider import DONE, OPENING, after, chunk, error, reply, stream

CODES = [
    *("cyber_policy", "bio_policy", "misalignment_policy_violation"),
    *("image_content_policy_violation", "invalid_image", "content_filter"),
]
CODEX = {"originator": "codex_exec"}
CLAUDE_CODE = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
GEMINI_CLI = {"user-agent": "GeminiCLI/0.72.0/m (linux; x64)"}
CREATED = {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress", "output": []}}
TEXT = {"type": "response.output_text.delta", "output_index": 0, "delta": "Well"}


def failed(code, **fields):
    return {"id": "resp_1", **fields, "status": "failed", "output": [], "error": {"code": code, "message": "No."}}


def failed_event(code, **fields):
    return {"type": "response.failed", "response": failed(code, **fields)}


ARRIVALS = {
    **{str(status): lambda code, status=status: error(status, "No.", code=code) for status in (400, 403, 429, 500)},
    "failed reply": lambda code: reply(failed(code)),
    "long failed reply": lambda code: reply(failed(code, instructions="Be good. " * 20_000)),
    "failed event": lambda code: stream(CREATED, failed_event(code)),
    "long failed event": lambda code: stream(CREATED, failed_event(code, instructions="Be good. " * 20_000)),
    "error event": lambda code: stream(CREATED, {"type": "error", "code": code, "message": "No."}),
    "quoted": lambda code: error(502, "Provider error", metadata={"raw": json.dumps({"error": {"code": code}})}),
}


@pytest.fixture
def serve_alias(serve):
    return lambda **more: serve("a b c", ROTATOR_ALIASES='{"any": ["mock/m", "mock/n"]}', **more)


async def ask(proxy, dialect, headers=None, streamed=True):
    if dialect == "gemini":
        action = "streamGenerateContent?alt=sse" if streamed else "generateContent"
        body = {"contents": [{"parts": [{"text": "hi"}]}]}
        return await proxy.post(f"/v1beta/models/any:{action}", body, headers=headers)
    body = {"input": "hi"} if dialect == "responses" else {"messages": HI}
    path = "/v1/chat/completions" if dialect == "chat" else f"/v1/{dialect}"
    return await proxy.post(path, {"model": "any", "stream": streamed, **body}, headers=headers)


@pytest.mark.parametrize("arrival", ARRIVALS)
async def test_a_refusal_costs_one_call_and_no_key_however_it_arrives(serve_alias, provider, arrival):
    proxy = await serve_alias(MOCK_WIRE="responses")
    for code in CODES:
        for dialect in ("responses", "chat", "messages", "gemini"):
            provider.script, provider.calls = {"*": ARRIVALS[arrival](code)}, []
            answer = await ask(proxy, dialect, streamed="event" in arrival)
            assert (answer.status, len(provider.calls), answer.headers["x-should-retry"]) == (400, 1, "false")
            assert code in answer.text.lower()
    assert set((await proxy.states()).values()) == {"ready"}


async def test_a_key_that_has_refused_several_prompts_while_others_answered_is_still_believed(serve_alias, provider):
    proxy, provider.script = await serve_alias(), {"a": error(400, "No.", code="cyber_policy")}
    answers = [await proxy.chat("any") for _ in range(15)]
    assert {(answer.status, answer.headers["x-rotator-attempts"]) for answer in answers} == {(200, "1"), (400, "1")}


@pytest.mark.parametrize(
    "refusal",
    [
        error(500, "Output blocked by content filtering policy"),
        error(422, "Content Exists Risk"),
        error(400, "Invalid prompt: your prompt was flagged. It is not allowed to set 'seed'.", code="invalid_prompt"),
        stream(OPENING, {"error": {"message": "Your request was rejected as a result of our safety system."}}),
        stream(OPENING, {"choices": [{"delta": {}, "finish_reason": "error", "error": {"code": "bio_policy"}}]}),
        stream(OPENING, {"error": {"code": "invalid_prompt", "message": "No."}}),
    ],
)
async def test_other_providers_refusals_are_sent_once_too(serve_alias, provider, refusal):
    proxy, provider.script = await serve_alias(), {"*": refusal}
    assert ((await proxy.chat("any", stream=True, seed=1)).status, len(provider.calls)) == (400, 1)


@pytest.mark.parametrize("message", ["The content filter is unavailable.", "The safety check timed out."])
async def test_a_broken_filter_is_no_refusal(serve_alias, provider, message):
    proxy, provider.script = await serve_alias(), {"*": [error(503, message)]}
    assert (await proxy.chat("any")).status == 200


@pytest.fixture(params=["after output", "after the 200"])
def refuse_late(request, serve_alias, provider):
    """Starts a proxy whose provider refuses when the status can no longer say so."""

    def start(code):
        early = after(0.05, error(403, "No.", code=code))
        provider.script = {"*": stream(CREATED, TEXT, failed_event(code)) if "output" in request.param else early}
        return serve_alias(MOCK_WIRE="responses", ROTATOR_KEEPALIVE=0.01)

    return start


@pytest.mark.parametrize("dialect", ["responses", "chat", "messages", "gemini"])
async def test_a_late_refusal_is_an_error_event_with_the_providers_code(refuse_late, provider, dialect):
    last = json.dumps(events_of((await ask(await refuse_late("invalid_image"), dialect)).text)[-1]).lower()
    assert "invalid_image" in last and len(provider.calls) == 1
    assert any(word in last for word in ("invalid_request_error", "invalid_argument", "response.failed"))


@pytest.mark.parametrize(("code", "told"), [("cyber_policy", "cyber_policy"), ("invalid_image", "invalid_prompt")])
async def test_codex_gets_a_code_on_which_it_stops(refuse_late, code, told):
    said = events_of((await ask(await refuse_late(code), "responses", CODEX)).text)[-1]["response"]["error"]
    assert said["code"] == told and code in str(said)


async def test_claude_code_gets_the_words_on_which_it_stops(refuse_late):
    events = events_of((await ask(await refuse_late("bio_policy"), "messages", CLAUDE_CODE)).text)
    assert [event["type"] for event in events[:2]] == ["message_start", "content_block_start"]
    said = events[-1]["error"]["message"]
    assert said.startswith("Output blocked by content filtering policy") and said.endswith("No. (bio_policy)")


async def test_gemini_cli_gets_text_and_a_finish_reason(refuse_late):
    [last] = events_of((await ask(await refuse_late("bio_policy"), "gemini", GEMINI_CLI)).text)[-1]["candidates"]
    assert last["finishReason"] == "SAFETY" and "bio_policy" in last["content"]["parts"][0]["text"]


async def test_a_filtered_answer_is_final_for_each_agent(serve_alias, provider):
    proxy, provider.script = await serve_alias(), {"*": stream(OPENING, chunk(finish="content_filter"), DONE)}
    assert events_of((await ask(proxy, "responses")).text)[-1]["type"] == "response.incomplete"
    last = events_of((await ask(proxy, "responses", CODEX)).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "invalid_prompt")
    last = events_of((await ask(proxy, "messages", CLAUDE_CODE)).text)[-1]
    assert last["error"]["message"].startswith("Output blocked")
    [last] = events_of((await ask(proxy, "gemini", GEMINI_CLI)).text)[-1]["candidates"]
    assert last["finishReason"] == "SAFETY" and "content filter" in last["content"]["parts"][0]["text"]


async def test_codex_is_not_given_a_status_that_it_would_retry_for_its_own_mistake(serve_alias, provider):
    proxy, provider.script = await serve_alias(), {"*": error(422, "messages[0].role: field required")}
    last = events_of((await ask(proxy, "responses", CODEX)).text)[-1]
    assert (last["response"]["error"]["code"], len(provider.calls)) == ("invalid_prompt", 1)
