"""The `rotator` command."""

import argparse
import asyncio
import gc
import inspect
import io
import sys
from importlib import import_module

COMMANDS = {
    "serve": "run the proxy",
    "launch": "run a coding agent on the pool",
    "keys": "add, list or remove your providers' keys",
    "status": "show the keys, today's usage, and what is left of each quota",
    "models": "show what each alias stands for now",
    "check": "test every configured key, for free",
    "probe": "test how closely an endpoint follows OpenAI's API",
    "embed": "embed the texts of a file or a folder",
    "batch": "run a file of requests in OpenAI's batch format",
    "cache": "show the size of the lasting cache of vectors and replies, or clear it",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, redirected output may not be Unicode
    parser = argparse.ArgumentParser(prog="rotator", description="One base URL in front of all your API keys.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        command.add_argument(
            "--env-file", metavar="FILE", help="trust this file, and read it in place of keys.env and .env"
        )
        if sys.argv[1:2] == [name]:  # importing the other commands would slow the start
            import_module(f"proxy.cli.{name}").add_arguments(command)
    gc.freeze()  # scanning the imported modules for garbage, mostly at exit, would take a fifth of a short command
    own, passed_on = sys.argv[1:], []
    if own[:1] == ["launch"] and "--" in own:
        own, passed_on = own[: own.index("--")], own[own.index("--") + 1 :]
    sys.exit(_run(parser.parse_args(own, argparse.Namespace(passed_on=passed_on))))


def _run(args: argparse.Namespace) -> int:
    from rotator import ConfigError, RotatorError
    from rotator.hosting import load_settings

    try:
        if args.command != "keys":  # `keys` loads its own settings, since its actions trust different files
            args.settings = load_settings(args.env_file)
            args.proxy_key = args.settings.proxy_api_key and args.settings.proxy_api_key.get_secret_value()
        outcome = import_module(f"proxy.cli.{args.command}").run(args)
        return int(asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome)
    except RotatorError as error:
        print(f"rotator: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
