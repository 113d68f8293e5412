"""The Agents SDK's conversations on real llama-server, a server that is still loading, and nginx's limiter."""

import asyncio
import json
import os
from collections import Counter
from typing import Literal

import agents

from tests.provider import Provider
from tests.real.programs import running_proxy
from tests.real.servers.programs import KEY, llama_server, nginx
from tests.real.servers.test_dialects import EXAMPLES


def example_items():
    for question, city, result in EXAMPLES:
        yield {"role": "user", "content": question}
        yield {"type": "function_call", "call_id": city, "name": "weather", "arguments": json.dumps({"city": city})}
        yield {"type": "function_call_output", "call_id": city, "output": result}
        yield {"role": "assistant", "content": result}


async def test_the_agents_sdk_holds_a_conversation_across_restarts_and_a_failover(llama, tmp_path):
    asked, claude = [], await Provider().start()

    @agents.function_tool
    def weather(city: Literal["Oslo", "Rome", "Paris"]) -> str:
        asked.append(city)
        return ["snow", "hail", "fog"][(len(asked) - 1) % 3]

    async def turn(text, previous, llamas_root, tool_choice):
        variables = {"LLAMACPP_API_BASE": llamas_root, "LLAMACPP_API_KEY": KEY, "ANTHROPIC_API_BASE": claude.url}
        variables |= {"ANTHROPIC_API_KEY": "k", "ROTATOR_ALIASES": json.dumps({"m": ["llamacpp/chat", "anthropic/m"]})}
        async with running_proxy(tmp_path, **variables) as proxy:
            settings = agents.ModelSettings(temperature=0, max_tokens=100, tool_choice=tool_choice)
            agent = agents.Agent(
                "guide", model=agents.OpenAIResponsesModel("m", proxy.openai), model_settings=settings, tools=[weather]
            )
            config = agents.RunConfig(tracing_disabled=True)
            return await agents.Runner.run(agent, text, previous_response_id=previous, run_config=config)

    previous, questions = None, [f"What is the weather in {city}?" for city in ("Oslo", "Rome", "Paris")]
    for question in questions:
        opening = [] if previous else example_items()
        previous = (
            await turn([*opening, {"role": "user", "content": question}], previous, llama, "required")
        ).last_response_id
    assert len(asked) >= 3 and {call.path for call in claude.calls} <= {"/v1/models"}

    last = await turn("Thank you.", previous, "http://127.0.0.1:9", None)
    await claude.stop()
    history = json.dumps([call.body.get("messages") for call in claude.calls])
    assert last.final_output == "Hello from upstream"
    assert all(words in history for words in (*questions, "snow", "fog", "Thank you."))


async def test_a_server_that_is_loading_its_model_is_waited_for(tmp_path):
    os.mkfifo(never := tmp_path / "model.gguf")
    with llama_server(tmp_path, never, "--fit", "off", waits=False) as root:
        variables = {"LLAMACPP_API_BASE": root, "LLAMACPP_API_KEY": KEY, "ROTATOR_MAX_WAIT": "4"}
        async with running_proxy(tmp_path / "state", **variables) as proxy:
            answer = await proxy.chat("llamacpp/chat")
    assert answer.status == 503 and "still loading" in answer.text and int(answer.headers["x-rotator-attempts"]) > 2


async def test_every_request_gets_past_nginxs_limiter_and_few_calls_are_refused(llama, tmp_path):
    with nginx(tmp_path, llama, rate="2r/s", burst=1) as root:
        variables = {"ACME_API_BASE": f"{root}/v1", "ACME_API_KEYS": f"{KEY}-1,{KEY}-2"}
        async with running_proxy(tmp_path / "state", **variables) as proxy:

            async def caller():
                return [(await proxy.chat("acme/chat", max_tokens=1)).status for _ in range(20)]

            statuses = Counter(
                status for some in await asyncio.gather(*(caller() for _ in range(4))) for status in some
            )
    calls = Counter((tmp_path / "statuses.log").read_text().split())
    assert statuses == {200: 80} and 0 < calls["503"] < 80, (statuses, calls)
