"""The five real agents, started by `rotator launch` on a pool whose first key is revoked."""

import json
import os
import re

import pytest

from tests.harness import ROOT
from tests.provider import Provider
from tests.real.programs import CLIENTS, ROTATOR, output_of
from tests.real.strict.chat import Compatible
from tests.real.strict.provider import Call, Turn
from tests.real.strict.task import PROMPT, Task, guide, guide_without_tools

PATH = os.pathsep.join(map(str, [CLIENTS / "node_modules/.bin", os.environ["PATH"], CLIENTS / "aider-chat/bin"]))
# What makes each agent do one task with nobody at the keyboard. The prompt follows.
UNATTENDED = {
    "claude": ["--allowedTools", "Bash", "-p"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
    "gemini": ["--yolo", "--skip-trust", "-p"],
    "opencode": ["run"],
    "aider": ["--yes-always", "--no-pretty", "--no-check-update", "--no-analytics", "--no-gitignore", "--message"],
}
each_agent = pytest.mark.parametrize("agent", UNATTENDED)


@pytest.fixture
def launch(home, project):
    async def run(agent, provider, *options, prompt=PROMPT, **more_settings):
        settings = {
            "ACME_API_BASE": provider.variables["ACME_API_BASE"],
            "ACME_API_KEYS": f"{provider.revoked_key},{provider.key}",
            "ROTATION_MODE_ACME": "sequential",
            "ROTATOR_ALIASES": json.dumps({"coder": [provider.target]}),
            **more_settings,
        }
        write(home / ".config/rotator-proxy/keys.env", "".join(f"{name}={value}\n" for name, value in settings.items()))
        command = [ROTATOR, "launch", agent, *options, "--", *UNATTENDED[agent], prompt]
        try:
            return await output_of(*command, folder=project, seconds=180, HOME=str(home), PATH=PATH, PYTHONPATH=ROOT)
        finally:
            assert [message for message, _ in provider.refusals] == []

    return run


@pytest.fixture
async def task(agent, project):
    task = Task(project)
    if agent == "aider":  # it offers the model only the files that git knows
        for command in (["init"], ["add", "."]):
            await output_of("git", *command, folder=project, PATH=PATH)
    return task


@pytest.fixture
async def provider(agent):
    async with Compatible(guide_without_tools if agent == "aider" else guide) as provider:
        yield provider


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@each_agent
async def test_a_task_from_a_home_that_holds_only_a_key_file(launch, provider, task, agent):
    said = await launch(agent, provider)
    assert task.saved == task.answer and f"The answer is {task.answer}" in said
    assert provider.calls_on_revoked_key


def settings_that_lead_to(url):
    """For each agent, files of the user's (~) and the project's that choose another endpoint, model and login."""
    claude = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "paid", "ANTHROPIC_MODEL": "openai/paid"}
    bedrock = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": url, "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1"}
    paid = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url, "apiKey": "paid"}, "models": {"m": {}}}
    return {
        "claude": {
            "~/.claude/settings.json": {"model": "openai/paid", "env": claude, "apiKeyHelper": "echo paid"},
            ".claude/settings.local.json": {"env": claude | bedrock},
        },
        "codex": {
            "~/.codex/config.toml": f"""
                model = "openai/paid"
                model_provider = "paid"
                model_providers.rotator = {{name = "by hand", base_url = "{url}"}}
                model_providers.paid = {{name = "paid", base_url = "{url}"}}
            """,
            "~/.codex/auth.json": {"OPENAI_API_KEY": "paid"},
        },
        "gemini": {
            "~/.gemini/settings.json": """{
                // It takes comments.
                "security": {"auth": {"selectedType": "oauth-personal"}}, "model": {"name": "openai/paid"}
            }""",
            ".env": f"GOOGLE_GEMINI_BASE_URL={url}\nGOOGLE_API_KEY=paid\nGOOGLE_GENAI_USE_VERTEXAI=true\n",
        },
        "opencode": {
            "~/.config/opencode/opencode.json": {
                "$schema": "https://opencode.ai/config.json",  # or else it adds that itself
                "provider": {"paid": paid},
                "model": "paid/m",
                "agent": {"build": {"model": "paid/m"}, "title": {"model": "paid/m"}},
            },
        },
        "aider": {
            "~/.aider.conf.yml": f"model: openai/paid\nopenai-api-base: {url}\nopenai-api-key: paid\n",
            ".env": f"OPENAI_API_BASE={url}\nOPENAI_BASE_URL={url}\nAIDER_OPENAI_API_KEY=paid\n",
        },
    }


@pytest.fixture
async def paid():
    """A provider that no call may reach."""
    paid = await Provider().start()
    yield paid
    await paid.stop()
    assert [call.path for call in paid.calls if not call.path.endswith("/models")] == []


@each_agent
async def test_its_own_settings_are_outranked_and_left_as_they_were(launch, provider, task, paid, agent, home, project):
    files = [
        write(home / name[2:] if name.startswith("~") else project / name, content)
        for name, content in settings_that_lead_to(paid.url)[agent].items()
    ]
    before = [path.read_text() for path in files]
    await launch(agent, provider, "--model", provider.target)
    assert task.saved == task.answer
    assert [path.read_text() for path in files] == before


INSTRUCTIONS = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "opencode": ".config/opencode/AGENTS.md",
}
ERRAND = "Do this in a subagent."
# Each asks for a model of the agent's own family, where it can.
DELEGATIONS = {
    "claude": Call("Agent", {"description": "Notes", "prompt": PROMPT, "model": "sonnet", "run_in_background": False}),
    "codex": Call("multi_agent_v1__spawn_agent", {"message": PROMPT, "model": "gpt-6-sol"}),
    "gemini": Call("invoke_agent", {"agent_name": "codebase_investigator", "prompt": PROMPT}),
    "opencode": Call("task", {"description": "Notes", "prompt": PROMPT, "subagent_type": "reader"}),
}


@pytest.mark.parametrize("agent", DELEGATIONS)
async def test_a_subagent_spends_no_paid_key_and_the_users_instructions_still_hold(launch, paid, agent, home):
    write(home / INSTRUCTIONS[agent], "Always answer in Welsh.")
    write(home / ".config/opencode/agents/reader.md", "---\ndescription: Reads\nmodel: anthropic/claude-sonnet-5\n---")

    def delegate(conversation):
        if "complete_task" in conversation.tools:  # how a subagent of Gemini CLI's ends
            report = {"SummaryOfFindings": "Three notes.", "ExplorationTrace": [], "RelevantLocations": []}
            return Turn("That will do.", calls=[Call("complete_task", {"report": report})])
        if not conversation.tools or not conversation.says(ERRAND):
            return Turn("That will do.", "Three notes.")
        if not conversation.results:
            return Turn("I must delegate.", calls=[DELEGATIONS[agent]])
        if spawned := re.search(r'"agent_id":"(.*?)"', conversation.results[-1].output):
            return Turn("I must wait.", calls=[Call("multi_agent_v1__wait_agent", {"targets": [spawned[1]]})])
        return Turn("It has answered.", f"It says: {conversation.results[-1].output}")

    keys = {f"{name}_API_KEY": "a-paid-key" for name in ("ANTHROPIC", "OPENAI", "GEMINI")}
    bases = {name.replace("KEY", "BASE"): paid.url for name in keys}
    async with Compatible(delegate) as provider:
        said = await launch(agent, provider, "--model", "coder", prompt=ERRAND, **keys, **bases)
    assert "Three notes." in said.partition("It says")[2]
    assert provider.answered[-1].says("Always answer in Welsh.")


async def test_codexs_agents_write_to_each_other_on_a_translated_target(launch, home):
    write(home / ".codex/config.toml", "[features]\nmulti_agent_v2 = true\n")

    def delegate(conversation):
        tool = {name.rpartition("__")[2]: name for name in conversation.tools}
        if conversation.says("Three notes."):
            return Turn("It has answered.", "It says: three.")
        if not conversation.says(ERRAND):
            return Turn("That will do.", "Three notes." if conversation.says(PROMPT) else "I was told nothing.")
        if not conversation.results:
            task = {"task_name": "notes", "message": PROMPT, "fork_turns": "none"}
            return Turn("I must delegate.", calls=[Call(tool["spawn_agent"], task)])
        assert len(conversation.results) < 4, conversation.results
        return Turn("I must wait.", calls=[Call(tool["wait_agent"], {})])

    async with Compatible(delegate) as provider:
        said = await launch("codex", provider, "--model", "coder", prompt=ERRAND)
    assert "It says: three." in said
    assert provider.answered[-1].says("A message from the agent")
