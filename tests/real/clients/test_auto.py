"""The real agents under `rotator launch`, with nothing but keys, while the free providers run out."""

import contextlib
import re

import pytest

from tests.harness import ROOT
from tests.provider import Provider
from tests.real.clients.test_launch import PATH, UNATTENDED, write
from tests.real.programs import ROTATOR, output_of
from tests.real.strict.chat import Groq
from tests.real.strict.gemini import Gemini
from tests.real.strict.task import PROMPT, Task, guide, step_of
from tests.routing.providers import FLASH, LISTS, OSS, TOO_LARGE, Pool


@pytest.fixture
def launch(home, project):
    async def run(agent, variables, **options):
        lines = (f"{name}={value}\n" for name, value in variables.items() if not name.endswith("_WIRE"))
        write(home / ".config/rotator-proxy/keys.env", "".join(lines))
        command = [ROTATOR, "launch", agent, "--", *UNATTENDED[agent], PROMPT]
        environment = {"HOME": str(home), "PATH": PATH, "PYTHONPATH": ROOT}
        return await output_of(*command, folder=project, seconds=150, with_errors=True, **environment, **options)

    return run


@pytest.fixture
async def scripted():
    provider = await Provider().start()
    yield provider
    await provider.stop()


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"])
async def test_a_task_goes_on_while_two_providers_run_out_and_nothing_is_paid_for(launch, scripted, agent, project):
    task, paid = Task(project), Pool(scripted, {"anthropic": LISTS["anthropic"]})
    free = [Gemini(guide), Groq(guide), Groq(guide, "cerebras")]
    variables = paid.variables
    async with contextlib.AsyncExitStack() as stack:
        for provider, model, spent_from in zip(free, (FLASH, OSS, "gpt-oss-120b"), (1, 2, 9), strict=True):
            provider.model, provider.listed = model, LISTS[provider.name]
            provider.spent = lambda conversation, first=spent_from: (step_of(conversation) or 0) >= first
            variables |= (await stack.enter_async_context(provider)).variables
        said = await launch(agent, variables | {"GROQ_DIALECTS": "[]"})
    assert [message for provider in free for message, _ in provider.refusals] == []
    assert task.saved == task.answer and f"The answer is {task.answer}" in said
    steps = [{step_of(conversation) for conversation in provider.answered} - {None} for provider in free]
    assert steps == [{0}, {1}, {2, 3}] and paid.called == []


@pytest.mark.parametrize("agent", UNATTENDED)
async def test_when_all_is_spent_it_says_when_to_come_back_and_stops(launch, scripted, agent):
    pool = Pool(scripted, {"groq": LISTS["groq"]})
    pool.spend("groq")
    said = " ".join((await launch(agent, pool.variables, statuses=range(256))).split())
    print(said)
    assert re.search(r"(again|back) (in 4 h 3\d min, )?at (\w+ \w+, \d+ )?\d?\d:\d\d", said), said


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini", "opencode"])
async def test_a_limit_on_tokens_is_not_shown_as_one_on_bytes(launch, scripted, agent):
    pool = Pool(scripted, {"groq": LISTS["groq"]})
    pool.steps["groq"] = TOO_LARGE
    said = await launch(agent, pool.variables, statuses=range(256))
    assert re.search("more tokens than|token limit", said) and "MB" not in said, said
