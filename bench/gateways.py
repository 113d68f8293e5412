"""The contestants. Each runs on one core and, if it can, spreads its calls over the same four keys."""

import json
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable
from copy import copy
from importlib import metadata

from bench.answers import CHAT_MODEL, CLIENT_KEY, EMBED_MODEL
from bench.rig import GATEWAY_CORE, ROOT, Rig, Server, free_port, until

PEERS = ROOT / ".venv-bench"
LITELLM = PEERS / "litellm/bin/litellm"
PORTKEY = PEERS / "portkey/node_modules/@portkey-ai/gateway"
COMPILED = PEERS / "compiled/bin"
KEYS = [f"sk-upstream-key-{index:05}" for index in range(4)]
OURS = "rotator"
# For translated turns: the model on each wire. Real names, so that looking up their limits and prices is counted.
WIRE_MODELS = {
    "chat": CHAT_MODEL,
    "Responses": CHAT_MODEL,
    "Messages": "claude-haiku-4-5",
    "Gemini": "gemini-3.8-flash",
}


def install_peers() -> None:
    """Once; delete the folder to get newer releases. Nothing of a peer's is run here."""
    if not LITELLM.exists():
        print("Installing LiteLLM", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", PEERS / "litellm"], check=True)
        pip = [LITELLM.with_name("pip"), "install", "--quiet"]
        # Earlier releases include three that were reported to carry a credential stealer.
        plan = subprocess.check_output([*pip, "--dry-run", "--no-deps", "--report=-", "litellm>=1.109.1"])
        release = json.loads(plan)["install"][0]["metadata"]
        # litellm[proxy] less the add-ons that it pins exactly, and that an index may not have yet: the licensed
        # enterprise features, database migrations, and an opt-in Rust server that passes these routes to Python.
        extra = [
            need.replace("extra == 'proxy'", "python_version > '3'")
            for need in (line.replace('"', "'") for line in release["requires_dist"])
            if "extra == 'proxy'" in need and not need.startswith("litellm-")
        ]
        subprocess.run([*pip, f"litellm=={release['version']}", *extra], check=True, timeout=1800)
    if not PORTKEY.exists():
        print("Installing Portkey", flush=True)
        npm = ["npm", "install", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
        subprocess.run([*npm, "--prefix", PEERS / "portkey", "@portkey-ai/gateway"], check=True, timeout=1800)


def install_compiled_peers() -> None:
    if not (COMPILED / "smg").exists():
        print("Installing Ferro and SMG", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", COMPILED.parent], check=True)
        subprocess.run([COMPILED / "pip", "install", "--quiet", "ferrogw", "smg"], check=False, timeout=1800)


def versions(peers: bool, compiled: bool) -> dict[str, str]:
    found = {"python": platform.python_version()}
    found |= {name: metadata.version(name) for name in ("aiohttp", "uvloop", "orjson", "litellm")}
    for tool in ["wrk", "nginx", "redis-server", *["node"] * peers]:
        said = subprocess.run([tool, "-v"], capture_output=True, text=True, timeout=30)
        number = re.search(r"\d+\.\d+\.\d+", said.stdout + said.stderr)
        found[tool] = number[0] if number else "unknown"
    if peers:  # read from files, because a peer never runs unconfined
        installed = next(PEERS.glob("litellm/lib/*/site-packages/litellm-*.dist-info"))
        found["LiteLLM"] = metadata.Distribution.at(installed).version
        found["Portkey"] = json.loads((PORTKEY / "package.json").read_text())["version"]
    for name, package in {"Ferro": "ferrogw", "SMG": "smg"}.items() if compiled else ():
        for installed in PEERS.glob(f"compiled/lib/*/site-packages/{package}-*.dist-info"):
            found[name] = metadata.Distribution.at(installed).version
    return found


def write_keys(server: Server, keys: list[str]) -> None:
    draft = server.folder / "keys.new"
    draft.write_text(f"MOCK_API_KEYS={','.join(keys)}\n")
    draft.replace(server.folder / "keys.env")


async def ours(rig: Rig, upstream: Server, name=OURS, keys=KEYS, workers=1, cores=(GATEWAY_CORE,), **env):
    """Default settings but for `env`, so auth, metrics and logging are on."""
    server = rig.server(name)
    server.prefix = "mock/"
    write_keys(server, keys)
    env.setdefault("ROTATOR_STATE_DIR", server.folder / "state")
    env |= {
        "PYTHONPATH": ROOT,
        "PROXY_API_KEY": CLIENT_KEY,
        "MOCK_API_BASE": upstream.url + "/v1",
    }
    command = [sys.executable, "-m", "proxy", "serve", "--port", server.port, "--workers", workers]
    return await server.start(*command, env=env, cores=cores)


def on_every_wire(upstream: Server) -> dict[str, str]:
    """Our settings for one provider on each wire, which speaks no other. Each wire's name is its model's alias."""
    providers = {"chat": "acme", "Responses": "openai", "Messages": "anthropic", "Gemini": "gemini"}
    env = {f"{name.upper()}_API_KEYS": ",".join(KEYS) for name in providers.values()}
    env |= {f"{name}_API_BASE": upstream.url + "/v1" for name in ("ACME", "OPENAI", "ANTHROPIC")}
    env |= {"OPENAI_WIRE": "responses", "GEMINI_WIRE": "gemini", "GEMINI_API_BASE": upstream.url + "/v1beta"}
    aliases = {wire: [f"{name}/{WIRE_MODELS[wire]}"] for wire, name in providers.items()}
    return env | {"ROTATOR_ALIASES": json.dumps(aliases)}


async def bare(rig: Rig, upstream: Server) -> Server:
    server = rig.server("bare relay")
    server.prefix = "mock/"
    command = [sys.executable, "-m", "bench.relay", server.port, upstream.url, *KEYS]
    return await server.start(*command, env={"PYTHONPATH": ROOT}, cores=[GATEWAY_CORE])


def confined(rig: Rig, name: str) -> Server:
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError(f"{name} is started only in a network namespace that has nothing but loopback")
    return rig.server(name)


async def litellm(rig: Rig, upstream: Server, more_models: Iterable[str] = (), **routing: object) -> Server:
    """As its production checklist advises: one worker for the core, a master key, errors-only logs."""
    server = confined(rig, "LiteLLM")
    models = {
        **{name: (f"openai/{name}", "/v1") for name in (CHAT_MODEL, EMBED_MODEL, *more_models)},
        # One for each wire, under that wire's name.
        "chat": (f"hosted_vllm/{WIRE_MODELS['chat']}", "/v1"),
        "Responses": (f"openai/responses/{WIRE_MODELS['Responses']}", "/v1"),
        "Messages": (f"anthropic/{WIRE_MODELS['Messages']}", ""),
        "Gemini": (f"gemini/{WIRE_MODELS['Gemini']}", "/v1beta"),
    }
    deployments = [
        {"model_name": name, "litellm_params": {"model": model, "api_key": key, "api_base": upstream.url + path}}
        for name, (model, path) in models.items()
        for key in KEYS
    ]
    config = {
        "model_list": deployments,
        "general_settings": {"master_key": CLIENT_KEY},
        "router_settings": {"routing_strategy": "simple-shuffle", **routing},
        "litellm_settings": {"set_verbose": False, "json_logs": True, "request_timeout": 600},
    }
    (server.folder / "config.yaml").write_text(json.dumps(config))
    env = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    options = ["--config", "config.yaml", "--host", "127.0.0.1", "--port", server.port, "--num_workers", 1]
    return await server.start(LITELLM, *options, env=env, cores=[GATEWAY_CORE])


async def ferro(rig: Rig, upstream: Server) -> Server:
    """Ferro Labs' gateway, in Go. It takes one key for a provider, and its own rate limit is turned off."""
    server = confined(rig, "Ferro")
    env = {"OPENAI_API_KEY": KEYS[0], "OPENAI_BASE_URL": upstream.url + "/v1", "MASTER_KEY": CLIENT_KEY}
    env |= {"PORT": server.port, "RATE_LIMIT_RPS": 0, "FERRO_MODEL_CATALOG_TIMEOUT": 0, "LOG_LEVEL": "error"}
    return await server.start(COMPILED / "ferrogw", "serve", env=env, cores=[GATEWAY_CORE])


async def smg(rig: Rig, upstream: Server) -> Server:
    """Shepherd Model Gateway, in Rust, in front of an OpenAI backend. It passes the caller's key through."""
    server = confined(rig, "SMG")
    options = ["--backend", "openai", "--worker-urls", upstream.url, "--host", "127.0.0.1", "--port", server.port]
    options += ["--log-level", "error", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    await server.start(COMPILED / "smg", "launch", *options, cores=[GATEWAY_CORE])

    async def has_its_backend() -> bool:
        async with rig.http.get(server.url + "/readiness") as reply:
            return reply.ok

    await until(has_its_backend, 30)
    return server


def litellm_route(wire: str, upstream: Server) -> tuple[str, dict[str, str]]:
    """The model and the headers that send a call out on that wire."""
    return wire, {}


def portkey_route(wire: str, upstream: Server) -> tuple[str, dict[str, str]]:
    return WIRE_MODELS[wire], portkey_config(wire, upstream)


def portkey_config(wire: str, upstream: Server, **more: object) -> dict[str, str]:
    """The header that makes Portkey spread a call over the keys, on that wire."""
    provider, path = {"Messages": ("anthropic", "/v1"), "Gemini": ("google", "")}.get(wire, ("openai", "/v1"))
    targets = [{"provider": provider, "api_key": key, "custom_host": upstream.url + path} for key in KEYS]
    return {"x-portkey-config": json.dumps({"strategy": {"mode": "loadbalance"}, "targets": targets, **more})}


async def portkey(rig: Rig, upstream: Server, **config: object) -> Server:
    """Its Node server without the console. It has no auth of its own, and takes its keys in a header."""
    server = confined(rig, "Portkey")
    server.warm_up = 15  # Node's compiler triples its rate over the first 10,000 requests or so
    server.headers |= portkey_config("chat", upstream, **config)
    command = [shutil.which("node"), PORTKEY / "build/start-server.js", f"--port={server.port}", "--headless"]
    return await server.start(*command, env={"NODE_ENV": "production"}, cores=[GATEWAY_CORE])


def without_rotation(portkey: Server, upstream: Server) -> Server:
    """The same Portkey process passing one key through: less than the others do, but its best rate."""
    plain = copy(portkey)
    plain.name = "Portkey, one key"
    plain.headers = {name: value for name, value in portkey.headers.items() if name != "x-portkey-config"}
    plain.headers |= {"x-portkey-provider": "openai", "x-portkey-custom-host": upstream.url + "/v1"}
    return plain
