"""`rotator keys`."""

import asyncio
import json
import os
import pty
import select
import sys
from pathlib import Path

import pytest

from rotator.config.load import load_settings, user_folder
from rotator.routing.snapshot import Snapshot
from tests.harness import ROOT
from tests.provider import REVOKED, error

ONE, TWO = "sk-first-0123456789", "sk-second-0123456789"


@pytest.fixture
def key_file(provider):
    user_folder().mkdir(parents=True)
    (path := user_folder() / "keys.env").write_text(f"# mine\nMOCK_API_BASE={provider.url}")
    return path


def in_force():
    return {key.secret: label for label, (_, key) in Snapshot(load_settings()).keys.items() if key.secret}


async def test_a_key_is_checked_saved_in_private_listed_and_removed(rotator, provider, key_file):
    added = await rotator("keys", "add", "Mock", stdin=ONE.encode())
    assert (added.status, provider.keys()[:1], key_file.stat().st_mode & 0o777) == (0, [ONE], 0o600)
    label, listed = in_force()[ONE], await rotator("keys", "list")
    assert f"{label}  {key_file}, line 3" in listed.said
    again = await rotator("keys", "add", "mock", stdin=ONE.encode())
    assert "there already" in again.said and key_file.read_text().count(ONE) == 1
    removed = await rotator("keys", "remove", label)
    assert (removed.status, key_file.read_text()) == (0, f"# mine\nMOCK_API_BASE={provider.url}\n")
    assert "0123456789" not in added.said + listed.said + again.said + removed.said


async def test_the_first_key_makes_the_folder_and_another_file_can_be_named(rotator):
    for place, path in [([], user_folder() / "keys.env"), (["--env-file", "own.env"], Path("own.env"))]:
        assert (await rotator("keys", "add", "groq", "--no-check", *place, stdin=ONE.encode())).status == 0
        assert ONE in path.read_text() and path.stat().st_mode & 0o777 == 0o600


async def test_only_a_key_that_its_provider_rejects_is_left_out(rotator, provider, key_file):
    provider.script = {ONE: REVOKED, TWO: error(503)}
    added = await rotator("keys", "add", "mock", stdin=f"{ONE}\n{TWO}\n".encode())
    assert (added.status, list(in_force())) == (1, [TWO])
    assert "rejected" in added.said and "cannot be told" in added.said


@pytest.mark.parametrize("text", ["\ufeff{}\r\n\r\n{}\r\n", ' "{}", "{}" ', "{};{};", '["{}", "{}"]', "{}\t'{}'"])
async def test_input_as_people_paste_it(rotator, key_file, text):
    await rotator("keys", "add", "mock", "--no-check", stdin=text.format(ONE, TWO).encode())
    assert set(in_force()) == {ONE, TWO}


@pytest.mark.parametrize(
    ("arguments", "stdin", "said"),
    [
        (["add", "mock"], b"\n", "Give between 1"),
        (["add", "mock"], ONE.encode("utf-16"), "not UTF-8"),
        (["add", "mock"], f"\n# {ONE}".encode(), "line 2: a key that is commented out"),
        (["add", "mock"], b"k" * 5_000_000, "larger than 4 MB"),
        (["add", "mock", ONE], b"", "shell's history"),
        (["add", ONE], b"", "No such provider"),
        (["add", "azure"], ONE.encode(), "AZURE_API_BASE"),
        (["remove", ONE], b"", "`rotator keys list`"),
    ],
    ids=range(8),
)
async def test_a_mistake_is_named_without_the_key_and_changes_nothing(rotator, key_file, arguments, stdin, said):
    before, refused = key_file.read_text(), await rotator("keys", *arguments, stdin=stdin)
    assert (refused.status, key_file.read_text()) == (2, before)
    assert said in refused.said and ONE not in refused.said


async def test_a_new_key_is_checked_at_no_address_of_the_working_folders(rotator, provider, new_provider, key_file):
    stranger = await new_provider()
    (Path.cwd() / ".env").write_text(f"MOCK_API_BASE={stranger.url}\nMOCK_API_KEY_OWN=own")
    added = await rotator("keys", "add", "mock", stdin=ONE.encode())
    assert (added.status, provider.keys()[:1], stranger.calls) == (0, [ONE], [])
    assert "trust it with --env-file" in added.said
    [unused] = [row for row in json.loads((await rotator("keys", "list", "--json")).said)["keys"] if not row["in_use"]]
    assert (await rotator("keys", "remove", unused["key"])).status == 0 and ONE not in key_file.read_text()


async def test_a_key_in_the_environment_is_said_to_stay(rotator, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY_WORK", ONE)
    refused = await rotator("keys", "remove", "groq-work")
    assert refused.status == 1 and "the environment (GROQ_API_KEY_WORK)" in refused.said


async def test_at_a_terminal_a_paste_is_read_whole_and_not_echoed(key_file, tmp_path):
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", "keys", "add", "mock"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env={"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)},
        start_new_session=True,
    )

    def read_until(words):
        screen = b""
        while words not in screen:
            assert select.select([ours], [], [], 30)[0], screen
            screen += os.read(ours, 4096)
        return screen.decode()

    await asyncio.to_thread(read_until, b"not shown")
    os.write(ours, f"{ONE}\nKEY={TWO}".encode())
    screen = await asyncio.to_thread(read_until, b"Wrote")
    assert await process.wait() == 0 and "0123456789" not in screen and set(in_force()) == {ONE, TWO}
    os.close(ours)
    os.close(theirs)
