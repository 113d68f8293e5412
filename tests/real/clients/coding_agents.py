"""How to point each real coding agent at the proxy, and run it once."""

import json
import os

from tests.real.programs import CLIENTS, output_of

PROGRAMS = CLIENTS / "node_modules/.bin"


async def run(program, arguments, variables, home, folder, may_fail):
    variables = {"HOME": str(home), "PATH": os.environ["PATH"], **variables}
    statuses = range(256) if may_fail else (0,)
    return await output_of(PROGRAMS / program, *arguments, folder=folder, seconds=120, statuses=statuses, **variables)


async def claude_code(proxy, model, prompt, home, folder, resume=False, retries=False):
    variables = {
        "ANTHROPIC_BASE_URL": proxy.root,
        "ANTHROPIC_AUTH_TOKEN": proxy.key,
        "ANTHROPIC_MODEL": model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": model,
        "CLAUDE_CODE_MAX_RETRIES": "2" if retries else "0",
    }
    arguments = ["-p", prompt, "--allowedTools", "Bash"]
    if resume:
        arguments.append("--continue")
    return await run("claude", arguments, variables, home, folder, retries)


async def codex(proxy, model, prompt, home, folder, resume=False, retries=False):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(f"""
        model = "{model}"
        model_provider = "rotator"
        model_reasoning_effort = "high"

        [model_providers.rotator]
        name = "rotator"
        base_url = "{proxy.url}"
        env_key = "PROXY_API_KEY"
        wire_api = "responses"
        request_max_retries = {2 if retries else 0}
        stream_max_retries = {2 if retries else 0}
    """)
    arguments = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    if resume:
        arguments += ["resume", "--last"]
    return await run("codex", [*arguments, prompt], {"PROXY_API_KEY": proxy.key}, home, folder, retries)


async def gemini_cli(proxy, model, prompt, home, folder, resume=False, retries=False):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"maxAttempts": 3 if retries else 1},
        "privacy": {"usageStatisticsEnabled": False},
    }
    (home / ".gemini").mkdir(exist_ok=True)
    (home / ".gemini/settings.json").write_text(json.dumps(settings))
    variables = {"GOOGLE_GEMINI_BASE_URL": proxy.root, "GEMINI_API_KEY": proxy.key, "GEMINI_MODEL": model}
    arguments = ["-p", prompt, "--yolo", "--skip-trust"]
    if resume:
        arguments += ["--resume", "latest"]
    return await run("gemini", arguments, variables, home, folder, retries)


AGENTS = [claude_code, codex, gemini_cli]
