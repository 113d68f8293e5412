"""The real coding agents, with their retries on, do not send a refused prompt again."""

import contextlib

import pytest

from tests.provider import DONE, OPENING, Provider, after, chunk, error, stream
from tests.real.clients import coding_agents
from tests.real.programs import running_proxy

REFUSAL = {"message": "No.", "code": "image_content_policy_violation"}
ENDINGS = {
    "status": error(403, **REFUSAL),
    "after output": stream(OPENING, chunk("Well"), 0.1, {"error": REFUSAL}),
    "after thinking": stream(OPENING, chunk({"reasoning": "Hmm."}), 0.1, {"error": REFUSAL}),
    "after the 200": after(0.6, error(403, **REFUSAL)),
    "filtered": stream(OPENING, chunk(finish="content_filter"), DONE),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("agent", coding_agents.AGENTS)
async def test_a_refused_prompt_is_sent_once(agent, ending, home, project, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        provider = await Provider().start()
        stack.push_async_callback(provider.stop)
        provider.script = {"*": ENDINGS[ending]}
        variables = {"MOCK_API_BASE": provider.url, "MOCK_API_KEYS": "a,b", "ROTATOR_KEEPALIVE": "0.3"}
        proxy = await stack.enter_async_context(
            running_proxy(tmp_path / "state", PROXY_API_KEY="the-key-that-clients-send", **variables)
        )
        await agent(proxy, "mock/m", "Say hello.", home, project, retries=True)
    assert len([call for call in provider.calls if call.body.get("tools")]) == 1
