"""The real Claude Code, Codex and Gemini CLI, with their retries off, against strict providers on every wire."""

import base64

import pytest

from tests.real.clients.coding_agents import AGENTS, codex
from tests.real.strict.chat import Compatible, Groq, Mistral, OpenAIChat
from tests.real.strict.gemini import Gemini
from tests.real.strict.messages import Opus, Sonnet
from tests.real.strict.provider import Call, Turn
from tests.real.strict.responses import OpenAIResponses
from tests.real.strict.task import PROMPT, STEPS, Task, guide, step_of

each_agent = pytest.mark.parametrize("agent", AGENTS)
ONE_FOR_EACH_WIRE = [OpenAIChat, OpenAIResponses, Sonnet, Gemini]


@pytest.fixture
def finish_task(strict_pool, home, project):
    async def finish(agent, *providers, alias="coder", model=None):
        task = Task(project)
        async with strict_pool(alias, *providers) as proxy:
            said = await agent(proxy, model or alias, PROMPT, home, project)
        assert task.saved == task.answer
        assert f"The answer is {task.answer}" in said

    return finish


def turns_of(provider):
    return [conversation for conversation in provider.answered if step_of(conversation) is not None]


def steps_of(provider):
    return [step_of(conversation) for conversation in turns_of(provider)]


def signatures_returned(provider):
    return [len(conversation.signatures) for conversation in turns_of(provider)]


@each_agent
@pytest.mark.parametrize("kind", [OpenAIChat, Groq, Mistral, Compatible])
async def test_a_task_on_chat(finish_task, agent, kind):
    provider = kind(guide)
    await finish_task(agent, provider, model=provider.target)
    assert steps_of(provider) == list(range(STEPS))


@each_agent
@pytest.mark.parametrize("kind", [OpenAIResponses, Sonnet, Opus, Gemini])
async def test_a_task_on_a_wire_that_signs_its_reasoning(finish_task, agent, kind):
    provider = kind(guide)
    await finish_task(agent, provider)
    assert steps_of(provider) == signatures_returned(provider) == list(range(STEPS))


@pytest.mark.parametrize("kind", ONE_FOR_EACH_WIRE)
async def test_a_task_with_the_custom_tool_that_codex_gives_its_own_models(finish_task, kind):
    provider = kind(guide)
    await finish_task(codex, provider, alias="gpt-6-sol")
    assert steps_of(provider) == list(range(STEPS))
    assert "exec_command" not in turns_of(provider)[0].tools


@each_agent
@pytest.mark.parametrize(
    ("first_kind", "second_kind", "second_name"),
    [
        (Sonnet, Mistral, None),
        (Gemini, OpenAIChat, None),
        (OpenAIResponses, Groq, None),
        (Opus, Gemini, None),
        (Gemini, OpenAIResponses, None),
        (OpenAIResponses, Sonnet, None),
        (Groq, Mistral, None),
        # Another provider on the same wire, which cannot read the first one's signatures.
        (OpenAIResponses, OpenAIResponses, "acme"),
        (Opus, Opus, "acme"),
        (Gemini, Gemini, "acme"),
    ],
)
async def test_a_task_fails_over_and_back(finish_task, agent, first_kind, second_kind, second_name):
    first, second = first_kind(guide), second_kind(guide, second_name)
    first.limited = lambda conversation: step_of(conversation) == 2
    second.limited = lambda conversation: step_of(conversation) != 2
    await finish_task(agent, first, second)
    assert (steps_of(first), steps_of(second)) == ([0, 1, 3], [2])
    assert signatures_returned(first) == ([0, 1, 2] if first.issued else [0, 0, 0])


PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
# Each client's tool for looking at a picture, and the argument that holds its path.
VIEWERS = {"Read": "file_path", "view_image": "path", "read_file": "file_path"}


@each_agent
@pytest.mark.parametrize("kind", ONE_FOR_EACH_WIRE)
async def test_a_resumed_session_whose_tool_returns_a_picture(strict_pool, home, project, agent, kind):
    picture = project / "pixel.png"
    picture.write_bytes(base64.b64decode(PIXEL))

    def look(conversation):
        if not conversation.says("Hello there."):
            return Turn("A greeting.", "Hello there.")
        if conversation.results:
            return Turn("I have looked.", f"Pictures seen: {len(conversation.images)}.")
        viewer = next(name for name in VIEWERS if name in conversation.tools)
        return Turn("I must look.", calls=[Call(viewer, {VIEWERS[viewer]: str(picture)})])

    async with strict_pool("coder", kind(look)) as proxy:
        assert "Hello there." in await agent(proxy, "coder", "Greet me.", home, project)
        assert "Pictures seen: 1." in await agent(proxy, "coder", "Look at the picture.", home, project, resume=True)
