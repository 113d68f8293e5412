"""Editing a key file: the loader reads back exactly what was meant, and nothing else changes."""

import os
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rotator import ConfigError
from rotator.config.key_file import KeyLocation, add_keys, find_keys, parse_provider, remove_key
from rotator.config.load import load_settings
from rotator.model.key import fingerprint
from rotator.routing.snapshot import Snapshot

FILE = Path("keys.env")


def loaded():
    return {key.secret for _, key in Snapshot(load_settings()).keys.values()}


@pytest.mark.parametrize("before", ["", "\ufeff", "\ufeff# mine\r\nGROQ_API_KEY=old\r\n", "# mine\n\n# more\n"])
def test_adding_and_removing_a_key_leaves_the_file_as_it_was(before):
    FILE.write_bytes(before.encode())
    FILE.chmod(0o640)
    add_keys(FILE, "groq", ["new"])
    add_keys(FILE, "groq", ["new"])
    assert FILE.read_text().count("new") == 1 and os.listdir() == ["keys.env"]
    assert "new" in loaded() and FILE.read_bytes().endswith(b"=new\r\n" if "\r" in before else b"=new\n")
    assert remove_key(FILE, "groq", "new") and not remove_key(FILE, "groq", "new")
    assert (FILE.read_bytes().decode(), FILE.stat().st_mode & 0o777) == (before, 0o640)


def test_a_new_file_is_private_and_a_link_stays_a_link():
    FILE.symlink_to("real.env")
    add_keys(FILE, "groq", ["one"])
    assert FILE.is_symlink() and Path("real.env").stat().st_mode & 0o777 == 0o600


def test_any_key_stays_text():
    chance = random.Random(1)
    keys = ["${HOME}", "a,b", "#a", "'", '"a"', "[1]", "a\\", "$(id)"]
    keys += ["".join(chance.choices(string.punctuation + "ab", k=8)) + "z" for _ in range(100)]
    FILE.write_text("GROQ_API_KEY=last-line-has-no-end")
    add_keys(FILE, "groq", keys)
    assert loaded() == {*keys, "last-line-has-no-end"}
    assert all(remove_key(FILE, "groq", key) for key in keys[:12])
    assert loaded() == {*keys[12:], "last-line-has-no-end"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("export GROQ_API_KEYS = a, gone,b  # ours\n", "export GROQ_API_KEYS = a,b  # ours\n"),
        ('\nGROQ_API_KEYS="a\ngone"\n# end', "\nGROQ_API_KEYS=a\n# end"),
        ('groq_api_keys=["gone", "not-gone"]', "groq_api_keys=not-gone"),
        ("GROQ_API_KEY_1='gone' # Ann's\nGROQ_API_KEY_2=gone\nXAI_API_KEY=gone\n", "# Ann's\nXAI_API_KEY=gone\n"),
        ("GROQ_API_KEY=stale\nGROQ_API_KEY=gone\n", "GROQ_API_KEY=stale\nGROQ_API_KEY=''\n"),
        (
            "NOTE='\nGROQ_API_KEY=gone\n'\rGROQ_API_KEYS=a gone #2\r",
            "NOTE='\nGROQ_API_KEY=gone\n'\rGROQ_API_KEYS=a #2\r",
        ),
        ("GROQ_API_KEYS=gone,stale\nGROQ_API_KEYS=gone\n", "GROQ_API_KEYS=stale\nGROQ_API_KEYS=''\n"),
        ("MINE=gone\nGROQ_API_KEY=${MINE}\n", "MINE=gone\n"),
    ],
)
def test_a_key_is_removed_however_it_was_written(before, after):
    FILE.write_bytes(before.encode())
    assert remove_key(FILE, "groq", "gone")
    assert FILE.read_bytes().decode() == after


def test_a_key_is_found_by_line_and_place_in_its_list():
    FILE.write_text("# mine\n\nGROQ_API_KEYS=a,b\nGOOGLE_API_KEY_LAB=c\n")
    places = find_keys(FILE)
    assert places[fingerprint("groq", "b")] == KeyLocation("GROQ_API_KEYS", 3, 2)
    assert places[fingerprint(parse_provider("Google"), "c")] == KeyLocation("GOOGLE_API_KEY_LAB", 4, None)


def test_simultaneous_edits_all_land():
    keys = [f"key{number}" for number in range(12)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: add_keys(FILE, "groq", [key]), keys))
    assert loaded() == set(keys)


@pytest.mark.parametrize("given", ["proxy", "rotator_admin", "local", "grok\nX=1", "nobody", None])
def test_only_a_provider_can_be_given_keys(given):
    with pytest.raises(ConfigError):
        parse_provider(given, ["proxy", "rotator_admin"])
