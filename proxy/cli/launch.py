"""`rotator launch`: runs a coding agent through a running proxy, or through one started just for it."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import TextIO

from yarl import URL

from proxy.auth import is_loopback
from proxy.cli.agents import models
from proxy.cli.agents.models import Model, Row
from proxy.cli.agents.own_proxy import output_in_log, own_proxy
from proxy.cli.agents.process import run_agent, withheld, without_web_proxy
from proxy.cli.agents.setups import AGENTS, Setup
from proxy.cli.offline import NO_KEYS
from proxy.cli.running import Endpoint, root_of, running_proxies
from proxy.cli.table import printable
from proxy.server import run_loop
from rotator import ConfigError, RotatorError
from rotator.config.load import state_folder
from rotator.routing.snapshot import Snapshot, checked_name

DEFAULT_ROOT = "http://127.0.0.1:8000"
NO_KEY = "no-key-needed"  # a placeholder, since agents refuse to start without a key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"rotator launch {{{','.join(AGENTS)}}} [options] [-- the agent's own arguments]"
    parser.add_argument("agent", choices=AGENTS, type=str.lower, help="found on PATH")
    parser.add_argument("--model", "-m", type=str.strip, help="provider/model or an alias, for all that the agent does")
    parser.add_argument("--print", action="store_true", help="show the settings, and start nothing")
    parser.add_argument("--url", help="of a proxy in a container or on another machine")


def run(args: argparse.Namespace) -> int:
    args.program = shutil.which(args.agent)
    if not (args.program or args.print):
        raise ConfigError(f"{args.agent} is not on PATH. To install it: {AGENTS[args.agent].install_command}")
    with output_in_log() as (stdout, stderr):
        return run_loop(_launch(args, stdout, stderr))


async def _launch(args: argparse.Namespace, stdout: TextIO, stderr: TextIO) -> int:
    agent = AGENTS[args.agent]
    unset = [*withheld(os.environ, args.settings), *filter(os.environ.__contains__, agent.bypasses)]
    async with contextlib.AsyncExitStack() as stack:
        running = await _running_proxy(args, stderr)
        if not running:
            _check_own_pool(args, stderr)
        proxy = running or await stack.enter_async_context(own_proxy(args.settings, args.env_file))
        model = await _model(args, proxy, stderr)
        if args.print:
            if not running:
                print("# No proxy is running. These settings are for `rotator serve`.", file=stdout)
                proxy = Endpoint(DEFAULT_ROOT, args.proxy_key or NO_KEY)
            setup = _prepare(args, proxy, model, state_folder() / "launch")
            print(_as_script(setup, unset, [args.agent, *setup.flags, *args.passed_on]), file=stdout)
            return 0
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rotator-launch-"))
        setup = _prepare(args, proxy, model, Path(folder))
        print(f"rotator: {args.agent} uses {printable(models.described(model))}, at {proxy.root}", file=stderr)
        return await run_agent([args.program, *setup.flags, *args.passed_on], setup.variables, unset, stdout, stderr)


async def _running_proxy(args: argparse.Namespace, stderr: TextIO) -> Endpoint | None:
    """Returns the proxy at --url, or else the first running proxy that answers, or else None."""
    key = args.proxy_key or NO_KEY
    for proxy in [Endpoint(root_of(args.url), key)] if args.url else running_proxies(args.env_file, key):
        try:
            await proxy.get("/v1/models")
            return proxy
        except RotatorError as error:
            if args.url:
                raise
            print(f"rotator: A running proxy is passed over. {error}", file=stderr)
    return None


def _check_own_pool(args: argparse.Namespace, stderr: TextIO) -> None:
    """Prints the configuration's notes before the agent takes over the screen. Raises ConfigError if it has no keys."""
    snapshot = Snapshot(args.settings)
    files = ", ".join(str(path.absolute()) for path in args.settings.files)
    for line in [f"Read {files or 'no files'}.", *snapshot.notices]:
        print(f"rotator: {printable(line)}", file=stderr)
    if not snapshot.remote:
        raise ConfigError(NO_KEYS)


async def _model(args: argparse.Namespace, proxy: Endpoint, stderr: TextIO) -> Model | None:
    """Chooses the agent's model. Returns None if the agent should keep its built-in model names."""
    agent = AGENTS[args.agent]
    if args.model is not None:
        if model := await models.find(proxy, checked_name(args.model)):
            return model
        print(f"rotator: {args.model} is not among the models that the providers list.", file=stderr)
        return Model(args.model)
    listed: list[Row] = (await proxy.get("/v1/models"))["data"]
    names = {row["id"] for row in listed}
    for alias in (args.agent, models.DEFAULT_ALIAS):
        if alias in names:
            return await models.find(proxy, alias)
    if matched := await models.find(proxy, models.DEFAULT_ALIAS):  # by a wildcard alias
        return matched
    # Keep the built-in names only if their provider is the only one, or an alias covers them. Otherwise they would
    # leave the other providers idle, and might cost money needlessly.
    has_only_its_own = {row["owned_by"] for row in listed} - {"rotator", "local"} == {agent.own_provider}
    if agent.own_family and (has_only_its_own or await models.find(proxy, f"{agent.own_family}*")):
        return None
    return models.first_alias(listed)


def _prepare(args: argparse.Namespace, proxy: Endpoint, model: Model | None, folder: Path) -> Setup:
    """Builds the agent's setup, and writes the files that it needs."""
    setup = AGENTS[args.agent].set_up(proxy, model, folder)
    if is_loopback(host := URL(proxy.root).host or ""):
        setup.variables |= without_web_proxy(os.environ, host)
    try:
        for path, content in setup.files.items():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2), "utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write in {folder}: {error.strerror}.") from None
    return setup


def _as_script(setup: Setup, unset: list[str], command: list[str]) -> str:
    lines = [f"unset {shlex.quote(name)}" for name in dict.fromkeys(unset) if name not in setup.variables]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    return "\n".join([*lines, shlex.join(command)])
