"""A real model behind the proxy: `transformers serve` on loopback."""

import contextlib
import json
import sys
from collections import Counter
from pathlib import Path

import openai
import pytest
import pytest_asyncio

from tests.harness import free_port, until
from tests.real.programs import MODELS, ROTATOR, Program, output_of, running_proxy

pytestmark = pytest.mark.asyncio(loop_scope="module")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROXIED = f"small/{MODEL}"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def direct():
    port = free_port()
    options = ("--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32")
    async with contextlib.AsyncExitStack() as stack:
        server = await Program().start(
            Path(sys.executable).with_name("transformers"), "serve", MODEL, *options, **MODELS
        )
        stack.push_async_callback(server.kill)
        await until(lambda: "running on" in server.output or server.process.returncode is not None, 300)
        assert server.process.returncode is None, server.output
        yield await stack.enter_async_context(
            openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        )


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def proxy(direct, tmp_path_factory):
    async with running_proxy(tmp_path_factory.mktemp("state"), SMALL_API_BASE=str(direct.base_url)) as proxy:
        yield proxy


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def wanted(direct):
    """The text and the token counts that the model gives when it is asked directly."""
    answer = await direct.chat.completions.create(model=MODEL, messages=QUESTION, temperature=0, max_tokens=40)
    assert "Paris" in answer.choices[0].message.content
    return answer.choices[0].message.content, answer.usage.prompt_tokens, answer.usage.completion_tokens


async def test_chat_streams(proxy, wanted):
    chunks = await proxy.openai.chat.completions.create(
        model=PROXIED, messages=QUESTION, temperature=0, max_tokens=40, stream=True
    )
    pieces = [choice.delta.content async for chunk in chunks for choice in chunk.choices if choice.delta.content]
    assert len(pieces) > 1 and "".join(pieces) == wanted[0]


async def test_messages_are_translated(proxy, wanted):
    request = {"model": PROXIED, "messages": QUESTION, "max_tokens": 40, "extra_body": {"temperature": 0}}
    async with proxy.anthropic.messages.stream(**request) as events:
        streamed = await events.get_final_message()
    for message in (streamed, await proxy.anthropic.messages.create(**request)):
        assert (message.content[0].text, message.usage.input_tokens, message.usage.output_tokens) == wanted
        assert message.stop_reason == "end_turn"


async def test_responses_are_translated(proxy, wanted):
    request = {"model": PROXIED, "input": QUESTION, "max_output_tokens": 40, "temperature": 0}
    async with proxy.openai.responses.stream(**request) as events:
        streamed = await events.get_final_response()
    for response in (streamed, await proxy.openai.responses.create(**request)):
        assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == wanted
        assert response.status == "completed"


async def test_the_probe_finds_the_same_directly_and_through_the_proxy(direct, proxy):
    async def findings(url, model):
        report = await output_of(ROTATOR, "probe", "--json", "--base-url", url, "--model", model)
        return {check["name"]: check["status"] for check in json.loads(report)["checks"]}

    found = await findings(str(direct.base_url), MODEL)
    print("Findings:", dict(Counter(found.values())))
    assert found["chat stream"] == found["completions stream"] == "passed"
    assert await findings(proxy.url, PROXIED) == found
