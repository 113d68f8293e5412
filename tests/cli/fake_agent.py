"""Stands in for a coding agent: it calls the proxy as its settings say, and reports what it was given."""

import json
import os
import signal
import sys
import time
import tomllib
import urllib.request
from pathlib import Path

name, arguments, env = Path(sys.argv[0]).name, sys.argv[1:], os.environ


def after(flag):
    return [arguments[index + 1] for index, argument in enumerate(arguments) if argument == flag]


def header(text):
    return dict([text.split(": ")]) if text else {}


def claude():
    given = json.loads(Path(*after("--settings")).read_text())["env"]
    extra = header(given.get("ANTHROPIC_CUSTOM_HEADERS"))
    used = [given.get("ANTHROPIC_MODEL", "claude-opus-9"), "claude-haiku-9"]
    return given["ANTHROPIC_BASE_URL"] + "/v1", given["ANTHROPIC_AUTH_TOKEN"], extra, used


def codex():
    config = tomllib.loads("\n".join(after("-c")))
    provider = config["model_providers"][config["model_provider"]]
    return provider["base_url"], env[provider["env_key"]], provider["http_headers"], [config["model"], "gpt-9-mini"]


def gemini():
    used = [env["GEMINI_MODEL"], "gemini-9-flash-lite"]
    return env["GOOGLE_GEMINI_BASE_URL"] + "/v1", env["GEMINI_API_KEY"], header(env["GEMINI_CLI_CUSTOM_HEADERS"]), used


def opencode():
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    used = [config[role].removeprefix("rotator/") for role in ("model", "small_model")]
    return config["provider"]["rotator"]["options"]["baseURL"], env["PROXY_API_KEY"], {}, used


def aider():
    used = [model.removeprefix("openai/") for model in after("--model") + after("--weak-model")]
    return after("--openai-api-base")[0], env["AIDER_OPENAI_API_KEY"], {}, used


url, key, headers, used = globals()[name]()


def call(model):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "hi"}]}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"Authorization": f"Bearer {key}", **headers})
    urllib.request.urlopen(request).close()


for model in used:
    call(model)
if "wait" in arguments:
    signal.signal(signal.SIGINT, lambda *_: (call(used[0]), os.write(1, b"interrupted\n")))
print(json.dumps({"url": url, "arguments": arguments, "environment": dict(env)}), flush=True)
if "wait" in arguments:
    for _ in range(600):
        time.sleep(0.05)
sys.exit(int(env.get("EXIT_WITH", 0)))
