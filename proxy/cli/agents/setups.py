"""Points each coding agent at the proxy, in ways that override the agent's own settings without editing them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from proxy.cli.agents import gemini_home, opencode_pins
from proxy.cli.agents.models import Model
from proxy.cli.running import Endpoint
from rotator.pipeline.resolve import DEFAULT_MODEL_HEADER

PROVIDER = "rotator"  # what the agent calls the proxy


@dataclass
class Setup:
    """The environment variables, flags and files that an agent is started with."""

    variables: dict[str, str]
    flags: list[str] = field(default_factory=list)
    files: dict[Path, Any] = field(default_factory=dict)  # a string is written as it is, anything else as JSON


class Agent(NamedTuple):
    """One supported coding agent. If `set_up` is given no model, the agent keeps its built-in model names."""

    set_up: Callable[[Endpoint, Any, Path], Setup]
    install_command: str
    own_family: str = ""  # the prefix of its built-in model names
    own_provider: str = ""  # the provider of those models
    bypasses: tuple[str, ...] = ()  # environment variables that would make it bypass the proxy


_CLAUDE_MODELS = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
)
_CLAUDE_BYPASSES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    *(f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "GATEWAY")),
    *(f"CLAUDE_CODE_USE_ANTHROPIC_{cloud}" for cloud in ("AWS", "GOOGLE_CLOUD")),
)


def claude(proxy: Endpoint, model: Model | None, folder: Path) -> Setup:
    variables = {"ANTHROPIC_BASE_URL": proxy.root, "ANTHROPIC_AUTH_TOKEN": proxy.key}
    if model:
        variables |= dict.fromkeys(_CLAUDE_MODELS, model.name)
        variables["ANTHROPIC_CUSTOM_HEADERS"] = f"{DEFAULT_MODEL_HEADER}: {model.name}"
        if model.context:
            variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(model.context)
    # The `env` of a settings file outranks the environment, and the file of --settings outranks the user's.
    path, settings = folder / "claude.json", {"env": dict.fromkeys(_CLAUDE_BYPASSES, "") | variables}
    return Setup(variables, ["--settings", str(path)], {path: settings})


def codex(proxy: Endpoint, model: Model | None, folder: Path) -> Setup:
    provider = {"name": PROVIDER, "base_url": f"{proxy.root}/v1", "env_key": "PROXY_API_KEY", "wire_api": "responses"}
    settings: dict[str, Any] = {"model_provider": PROVIDER}
    if model:
        provider[f"http_headers.{DEFAULT_MODEL_HEADER}"] = model.name
        settings |= {"model": model.name, "review_model": model.name}
        if model.context:
            settings["model_context_window"] = model.context
        if not model.name.startswith("openai/"):
            settings["web_search"] = "disabled"  # a tool that OpenAI hosts
    settings |= {f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()}
    flags = [part for name, value in settings.items() for part in ("-c", f"{name}={json.dumps(value)}")]
    return Setup({"PROXY_API_KEY": proxy.key}, flags)


def gemini(proxy: Endpoint, model: Model | None, folder: Path) -> Setup:
    home = gemini_home.mirror_home()
    variables = {"GOOGLE_GEMINI_BASE_URL": proxy.root, "GEMINI_API_KEY": proxy.key, "GEMINI_CLI_HOME": str(home)}
    if model:
        # To Gemini CLI, `auto` means an extra call on each turn to choose a model, so it gets another name.
        # The header tells the proxy which model to use in place of that name.
        name = f"{PROVIDER}-auto" if model.name == "auto" else model.name
        variables |= {"GEMINI_MODEL": name, "GEMINI_CLI_CUSTOM_HEADERS": f"{DEFAULT_MODEL_HEADER}: {model.name}"}
    return Setup(variables, files={home / gemini_home.SETTINGS: gemini_home.settings_with_key()})


def opencode(proxy: Endpoint, model: Model, folder: Path) -> Setup:
    described: dict[str, Any] = {"name": model.name}
    if model.context and model.output:
        described["limit"] = {"context": model.context, "output": model.output}
    if model.images:
        described["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{proxy.root}/v1", "apiKey": "{env:PROXY_API_KEY}"},
        "models": {model.name: described},
    }
    name = f"{PROVIDER}/{model.name}"
    config = {"provider": {PROVIDER: provider}, "enabled_providers": [PROVIDER], "model": name, "small_model": name}
    config["agent"] = {agent: {"model": name} for agent in opencode_pins.pinned_agents()}
    return Setup({"PROXY_API_KEY": proxy.key, "OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def aider(proxy: Endpoint, model: Model, folder: Path) -> Setup:
    # Aider loads a project's .env over its environment, then the file of --env-file, and then applies its options.
    name, url = f"openai/{model.name}", f"{proxy.root}/v1"
    key_file = folder / "aider.env"  # not a flag, since other users can read a command line
    flags = ["--openai-api-base", url, "--set-env", f"OPENAI_BASE_URL={url}", "--env-file", str(key_file)]
    flags += ["--model", name, "--weak-model", name, "--editor-model", name, "--no-show-model-warnings"]
    variables = {"AIDER_OPENAI_API_KEY": proxy.key, "OPENAI_API_KEY": proxy.key, "OPENAI_API_BASE": url}
    setup = Setup(variables, flags, {key_file: f"AIDER_OPENAI_API_KEY={json.dumps(proxy.key)}\n"})
    if model.context:
        path = folder / "aider.json"
        facts = {"max_input_tokens": model.context, "supports_vision": model.images, "litellm_provider": "openai"}
        setup.files[path] = {name: facts | {"mode": "chat"}}
        setup.flags += ["--model-metadata-file", str(path)]
    return setup


AGENTS = {
    "claude": Agent(claude, "npm install -g @anthropic-ai/claude-code", "claude-", "anthropic", _CLAUDE_BYPASSES),
    "codex": Agent(codex, "npm install -g @openai/codex", "gpt-", "openai", ("CODEX_API_KEY",)),
    "gemini": Agent(
        gemini,
        "npm install -g @google/gemini-cli",
        "gemini-",
        "gemini",
        ("GOOGLE_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_GCA"),
    ),
    "opencode": Agent(opencode, "npm install -g opencode-ai"),
    "aider": Agent(aider, "pipx install aider-chat"),
}
