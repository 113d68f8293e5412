"""`rotator keys`: adds, lists and removes provider keys in the key files."""

import argparse
import asyncio
import contextlib
import os
import stat
from pathlib import Path

import orjson
from pydantic import SecretStr

from proxy.admin.sources import Source, find_sources, why_not_removable
from proxy.cli.check import check
from proxy.cli.offline import NO_KEYS
from proxy.cli.secret_input import read_secrets
from proxy.cli.table import print_notes, print_table
from rotator import ConfigError, RotatorError, Settings
from rotator.config import key_file
from rotator.config.load import key_files, load_settings, user_folder
from rotator.config.pasted_keys import MAX_TEXT_BYTES, read_keys
from rotator.config.settings import ProviderSettings
from rotator.model.key import Key, fingerprint
from rotator.routing.provider import Provider, build_provider
from rotator.routing.snapshot import Snapshot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    add = actions.add_parser("add", help="ask for a key or read standard input, check it, and save it")
    add.add_argument("provider", help="such as gemini, groq or openai")
    add.add_argument("misplaced", nargs="*", help=argparse.SUPPRESS)  # argparse's own error would print the key
    add.add_argument("--no-check", action="store_true", help="save it without asking the provider")
    listing = actions.add_parser("list", help="show each key's label, and where the key stands")
    listing.add_argument("--json", action="store_true", help="print them as JSON")
    remove = actions.add_parser("remove", help="take keys out of the key files")
    remove.add_argument("labels", nargs="+", metavar="LABEL", help="as `rotator keys list` shows it")
    for action in (add, listing, remove):
        action.add_argument("--env-file", metavar="FILE", default=argparse.SUPPRESS, help="use this key file")


def run(args: argparse.Namespace) -> int:
    return {"add": _add, "list": _list, "remove": _remove}[args.action](args)


def _add(args: argparse.Namespace) -> int:
    """Reads, checks and saves new keys. Returns 1 if the provider rejected any, and otherwise 0."""
    if args.misplaced:
        raise ConfigError("A key on the command line stays in the shell's history. Type it when asked, or pipe it in.")
    path = key_files(args.env_file)[0]
    # For a key that goes into the user's folder, ignore the working folder: it must not choose where the key is sent.
    settings = load_settings(args.env_file, working_folder=path.parent != user_folder(), missing_ok=True)
    name = key_file.parse_provider(args.provider, settings.providers)
    present = {key.secret: key.label for _, key in Snapshot(settings).keys.values()}
    given, skipped = read_keys(read_secrets(f"Keys for {name} (they are not shown): ", MAX_TEXT_BYTES), name, present)

    in_file = key_file.find_keys(path)
    rows = [[present.get(key, name), "there already", ""] for key in given if fingerprint(name, key) in in_file]
    new = [key for key in given if fingerprint(name, key) not in in_file]
    provider = _provider_with(name, settings, new) if new else None
    findings = _findings(args, provider, settings) if provider else {}
    accepted = []
    for key in provider.keys if provider else ():
        finding, reason = findings.get(key.label, ("not checked", ""))
        rows.append([key.label, "not saved" if finding == "rejected" else "saved", f"{finding}. {reason}"])
        if finding != "rejected":
            accepted.append(key.secret)
    if accepted:
        key_file.add_keys(path, name, accepted)
    print_table(["KEY", "RESULT", "CHECK"], rows)
    print_notes(skipped)
    if accepted:
        print(f"Wrote {path}.")
        print_notes([*_keep_private(path), *_notes_on(name, args.env_file)])
    return int(len(accepted) < len(new))


def _provider_with(name: str, settings: Settings, keys: list[str]) -> Provider:
    """Builds the provider as it is configured, but with only these keys."""
    only = {"api_keys": list(map(SecretStr, keys)), "named_keys": {}, "keys": {}}
    notices: list[str] = []
    if provider := build_provider(
        name, settings.providers.get(name, ProviderSettings()).model_copy(update=only), notices
    ):
        return provider
    raise ConfigError(f"{notices[-1]} Set that first, in the file that the key is for.")


def _findings(args: argparse.Namespace, provider: Provider, settings: Settings) -> dict[str, tuple[str, str]]:
    """Checks the provider's keys. Returns each key's finding and its reason, by label."""
    if args.no_check:
        return {}
    with contextlib.suppress(ConfigError):  # a broken file in the working folder need not stop this
        here = load_settings(args.env_file, missing_ok=True).providers.get(provider.name)
        if here and here.api_base and not provider.settings.api_base:
            # The key may be meant for that address, so do not send it to the provider's default one.
            reason = "The working folder names another address for this provider."
            return {key.label: ("not checked", reason) for key in provider.keys}
    alone = settings.model_copy(update={"providers": {provider.name: provider.settings}, "aliases": {}})
    rows, _ = asyncio.run(check(alone))
    return {row["key"]: (row["finding"], row["reason"]) for row in rows}


def _keep_private(path: Path) -> list[str]:
    """Makes a key file in the user's folder private. Returns a note if other users can still read the file.

    A file elsewhere is left alone, since it may be readable on purpose, such as by a container's user.
    """
    if os.name != "posix" or not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return []
    if path.parent == user_folder():
        with contextlib.suppress(OSError):
            path.chmod(0o600)
            return []
    return [f"Other users can read {path}. To stop that: chmod 600."]


def _notes_on(provider: str, env_file: str | None) -> list[str]:
    try:
        return [note for note in Snapshot(load_settings(env_file)).notices if provider in note.split()]
    except ConfigError as error:
        return [str(error)]


def _list(args: argparse.Namespace) -> int:
    in_use = Snapshot(load_settings(args.env_file))
    keys = _all_keys(in_use, args.env_file)
    sources = find_sources([key for _, key in keys.values()], key_files(args.env_file))
    rows = [
        {"key": label, "provider": provider.name, "source": sources[label], "in_use": label in in_use.keys}
        for label, (provider, _) in keys.items()
    ]
    if args.json:
        print(orjson.dumps({"keys": rows, "notices": in_use.notices}, option=orjson.OPT_INDENT_2).decode())
        return 0
    if keys:
        unused = {label: "" if label in in_use.keys else "unused in this folder" for label in keys}
        print_table(["KEY", "WHERE", ""], ([label, _place(sources[label]), unused[label]] for label in keys))
    else:
        print(NO_KEYS)
    print_notes(in_use.notices)
    return 0


def _remove(args: argparse.Namespace) -> int:
    keys, files = _all_keys(Snapshot(load_settings(args.env_file)), args.env_file), key_files(args.env_file)
    labels = list(dict.fromkeys(label.strip().lower() for label in args.labels))
    for number, label in enumerate(labels, 1):
        if label not in keys:  # it may be a key, so it is not quoted
            raise ConfigError(f"Argument {number} is not the label of any key. `rotator keys list` shows the labels.")
    sources = find_sources([keys[label][1] for label in labels], files)
    kept = []
    for label in labels:
        provider, key = keys[label]
        edited = [path for path in files if key.secret and key_file.remove_key(path, provider.name, key.secret)]
        for path in edited:
            print(f"Removed {label} from {path}.")
        kept.append(why_not_removable(label, sources[label]))
    if any(kept):
        raise RotatorError(" ".join(filter(None, kept)))
    return 0


def _all_keys(in_use: Snapshot, env_file: str | None) -> dict[str, tuple[Provider, Key]]:
    """Returns the keys in use, by label, plus those of the user's folder that are unused in this working folder."""
    elsewhere = Snapshot(load_settings(env_file, working_folder=False)).keys if not env_file else {}
    return {label: entry for label, entry in elsewhere.items() if entry[1].secret} | in_use.keys


def _place(source: Source) -> str:
    position = f", number {source['position']}" if source.get("position") else ""
    if source["kind"] == "file":
        return f"{source['file']}, line {source['line']}{position}"
    if source["kind"] == "environment":
        return f"the environment, {source['variable']}{position}"
    return "rotator.toml or ROTATOR_PROVIDERS" if source["kind"] == "settings" else "no key is sent"
