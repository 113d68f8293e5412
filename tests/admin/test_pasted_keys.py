"""Pasted text gives its real keys, once each, and nothing else."""

import json
import random
import string
import uuid
from pathlib import Path

import pytest

from rotator import ConfigError
from rotator.config.key_shapes import issuer
from rotator.config.pasted_keys import read_keys

ALPHANUMERIC = string.ascii_letters + string.digits
SHAPES = [
    ("sk-proj-", ALPHANUMERIC + "-_", 156, ""),
    ("AIza", ALPHANUMERIC + "-_", 35, ""),
    ("gsk_", ALPHANUMERIC, 52, ""),
    ("hf_", string.ascii_letters, 34, ""),
    ("", ALPHANUMERIC, 32, ""),
    ("", "0123456789abcdef", 32, ""),
    ("Zm9v", ALPHANUMERIC + "+/", 58, "=="),
]
LINES = [
    *("@", "  @\t", '"@",', "'@';", "“@”", "`@`", "\u200b@\u00a0", "@,@", "@ # work account", "@ // ours", "@ (work)"),
    *("KEY1=@", "NAME = @", "export OPENAI_API_KEY_7='@'  # Ann's", "set key=@", '$env:OPENAI_API_KEY = "@"'),
    *("api_key: @", '"api_key": "@",', 'OpenAI(api_key="@")', 'keys = ["@"]', "OPENAI_API_KEY_3FA9B2C1=@", "work:@"),
    *("1. @", "12) @", "3.@", "#4 @", "- @", "* @", "• @", "Key 2: @.", "Bearer @", '-H "Authorization: Bearer @" \\'),
    *(
        "Account #2\t@\tactive",
        "7,production-account-2,@,2026-01-05T10:11:12Z",
        "| Zoë | @ | gen-lang-client-0123456789 |",
    ),
    "ann\0example.com:@",
    "ann.lee2@example.com;@;org-Ab3dE6gH9jK2mN5pQ8sT1vW4".replace("@e", "\0e"),
]
NOT_KEYS = [
    *("# @", "#@", "// @", "  # OPENAI_API_KEY=@", "; @", "~~@~~", "PROXY_API_KEY=@", "ROTATOR_ADMIN_KEY=@"),
    *("ANTHROPIC_API_KEY=@", "DB_PASSWORD=@", "https://example.com/v1?key=@", "OPENAI_API_BASE=http://localhost:1/v1"),
    *(
        "sk-****abcd",
        "sk-proj-Ab3dE6gH9jK2mN5p...T1vW",
        "AIzaSyAb3dE6gH9jK2…",
        "sk-••••••••••••••••abcd",
        "sk-" + "x" * 40,
    ),
    *("Bearer", "1.", "My keys for 2026", "name,key,created", "production-account-2", "----------------------------"),
    *("OPENAI_API_KEY=", "OPENAI_API_KEY=<your key>", "OPENAI_API_KEY=your-api-key-here", "OPENAI_API_KEY=${OTHER}"),
    *("OPENAI_API_KEY_12", "api.groq.com/openai/v1", "sk-Ab3dE6gH9jK2mN5pQ8sTé1vW4", "OPENAI_API_KEY=sk-****abcd"),
]
ONE, TWO = "sk-first-0123456789", "Ab3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF"


def new_key(chance):
    if chance.random() < 0.1:
        return str(uuid.UUID(int=chance.getrandbits(128)))
    prefix, alphabet, length, end = chance.choice(SHAPES)
    return prefix + "".join(chance.choices(alphabet, k=length)) + end


@pytest.mark.parametrize("as_list", [False, True])
def test_any_mix_of_lines_gives_the_real_keys_and_names_the_other_lines(as_list):
    chance = random.Random(1)
    for _ in range(300):
        forms = chance.sample(LINES, 6) + chance.sample(NOT_KEYS, 4)
        chance.shuffle(forms)
        keys = [new_key(chance) for _ in forms]
        keys = [key if issuer(key) is None else f"gsk_{key}" for key in keys]  # another provider's would be skipped
        lines = [form.replace("@", key).replace("\0", "@") for form, key in zip(forms, keys, strict=True)]
        text = chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n", "\r"]).join(lines)
        pasted = read_keys(lines if as_list else text, "groq")
        assert pasted.keys == [key for form, key in zip(forms, keys, strict=True) if form in LINES], lines
        named = " ".join(pasted.notes).replace(",", " ").replace(":", " ").split()
        assert all(str(number) in named for number, form in enumerate(forms, 1) if form in NOT_KEYS), lines
        assert not any(key[-8:] in note for key in keys for note in pasted.notes)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (json.dumps([ONE, TWO + "/+"]).replace("/", "\\/"), [ONE, TWO + "/+"]),
        (json.dumps([{"id": str(uuid.UUID(int=7**45)), "key": key} for key in (ONE, TWO)], indent=2), [ONE, TWO]),
        (f"{ONE}, {TWO}", [ONE, TWO]),
        (f"{uuid.UUID(int=7**45)}\t{TWO}", [TWO]),
        (f"GROQ_API_KEYS={ONE},{TWO}\nOPENAI_API_KEY=sk-{TWO}\nGITHUB_TOKEN=ghp_{TWO}\nPORT=80", [ONE, TWO]),
        (f"**{ONE}**\n-{ONE}", [ONE]),
        ("My key for 2026\n- Bearer token-abc123", ["token-abc123"]),
        ("GROQ_API_KEY = 'p@ss(1)#'  # my own server's", ["p@ss(1)#"]),
    ],
)
def test_other_layouts(text, keys):
    assert read_keys(text, "groq").keys == keys


@pytest.mark.parametrize(
    "given", ["secret", "“secret”", ["secret..."], "secret" * 999, "a:" * 10**6, [], [1], 7], ids=range(8)
)
def test_what_has_no_key_is_refused_without_being_quoted(given):
    with pytest.raises(ConfigError) as refusal:
        read_keys(given, "groq")
    assert "sec" not in str(refusal.value)


async def test_thirty_keys_give_thirty_through_the_api(serve_file):
    keys, proxy = [new_key(random.Random(seed)) for seed in range(30)], await serve_file("")
    lines = [*keys[:20], *(f"OPENAI_API_KEY_{n}={key}" for n, key in enumerate(keys[20:])), keys[0], f"# {ONE}"]
    added = await proxy.post("/admin/keys", {"provider": "mock", "keys": "\r\n".join(lines)})
    assert len(added.json["added"]) == 30 and "Skipped in line 32: a key that is commented out." in added.json["notes"]
    saved = [line.partition("=")[2] for line in Path("keys.env").read_text().splitlines() if "_API_KEY" in line]
    assert saved == keys
