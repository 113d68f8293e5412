"""`rotator launch`, with stand-ins for the agents. The real ones are in tests/real."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.harness import until
from tests.provider import REVOKED
from tests.routing.providers import FLASH, LISTS, OSS, Pool

AGENTS = ["claude", "codex", "gemini", "opencode", "aider"]
GOOD, BAD = "sk-good-0123456789", "sk-revoked-0123456789"
START_OF_A_KEY = re.compile(r"(?<![\w-])sk-")  # not within a word, where a random token can have it


@pytest.fixture
def launch(command, provider, tmp_path):
    """The home holds only a key file, with a failing key in it."""
    (programs := tmp_path / "bin").mkdir()
    for name in AGENTS:
        (programs / name).write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('fake_agent.py').read_text()}")
        (programs / name).chmod(0o755)
    (folder := tmp_path / ".config/rotator-proxy").mkdir(parents=True)
    (folder / "keys.env").write_text(f"MOCK_API_BASE={provider.url}\nMOCK_API_KEYS={BAD},{GOOD}")
    provider.script[BAD] = REVOKED
    return lambda *arguments, **variables: command("launch", *arguments, **{"PATH": programs, **variables})


def report_of(launched):
    return next((json.loads(line) for line in launched.output.splitlines() if line.endswith("}}")), None)


def models_served(provider):
    return [call.body["model"] for call in provider.calls if call.body and call.key != BAD]


@pytest.mark.parametrize("agent", AGENTS)
async def test_every_model_of_an_agent_goes_to_the_pool_and_it_gets_no_key(launch, provider, agent):
    keys = {"MOCK_API_KEY_2": "sk-other-0123456789", "COPY": f"Bearer {GOOD}", "ROTATOR_ADMIN_KEY": "sk-admin"}
    launched = await launch(agent, "--model", "mock/m", "--", "--print", "--", "a b", EXIT_WITH=7, **keys)
    assert await launched.wait() == 7, launched.output
    assert models_served(provider) == ["m", "m"]
    assert report_of(launched)["arguments"][-3:] == ["--print", "--", "a b"]
    assert not START_OF_A_KEY.search(launched.output)
    assert len(launched.output.splitlines()) == 3  # two of the launcher's, and none of the log's


async def test_ctrl_c_is_left_to_the_agent_and_sigterm_is_passed_on(launch, provider, tmp_path):
    launched = await launch("claude", "--", "wait")
    await until(lambda: report_of(launched), 30)
    os.killpg(launched.process.pid, signal.SIGINT)
    await until(lambda: "interrupted" in launched.output)
    launched.process.terminate()
    assert await launched.wait() == 128 + signal.SIGTERM
    assert models_served(provider) == ["m"] * 3
    assert (tmp_path / ".local/state/rotator-proxy/launch.log").read_text().count(" 200 chat/completions") == 3


async def test_a_running_proxy_is_used_until_it_dies(launch, spawn):
    proxy = await spawn(PROXY_API_KEY="p")
    launched = await launch("codex", PROXY_API_KEY="p")
    assert await launched.wait() == 0 and report_of(launched)["url"] == proxy.url
    await proxy.command.kill()
    launched = await launch("codex", PROXY_API_KEY="p")
    assert await launched.wait() == 0 and "passed over" not in launched.output


async def test_with_no_alias_it_uses_auto_and_says_what_that_stands_for(launch, provider, tmp_path):
    pool = Pool(provider, {name: LISTS[name] for name in ("anthropic", "gemini", "groq")})
    pool.spend("gemini")
    (tmp_path / ".config/rotator-proxy/keys.env").write_text("".join(f"{n}={v}\n" for n, v in pool.variables.items()))
    launched = await launch("claude")
    assert await launched.wait() == 0, launched.output
    assert f"claude uses auto (gemini/{FLASH}, groq/{OSS}, anthropic/claude-sonnet-5-5)" in launched.output
    assert pool.called == [f"gemini/{FLASH}", f"groq/{OSS}", f"groq/{OSS}"]


async def test_print_starts_no_agent(launch, provider):
    launched = await launch("claude", "--print", "-m", "mock/m", PATH="")
    assert await launched.wait() == 0 and not models_served(provider)
    assert "export ANTHROPIC_DEFAULT_SONNET_MODEL=mock/m\n" in launched.output
    assert not START_OF_A_KEY.search(launched.output)


async def test_an_absent_agent_is_named_with_the_way_to_install_it(launch):
    launched = await launch("codex", PATH="")
    assert await launched.wait() == 2 and "not on PATH. To install it: npm" in launched.output
