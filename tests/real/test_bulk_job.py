"""`rotator embed` with the real local model, on real text: the docstrings of Python's own library."""

import ast
import asyncio
import csv
import re
import signal
import sysconfig
from pathlib import Path

import numpy as np

from tests.harness import until
from tests.real.programs import LOCAL, MODELS, ROTATOR, Program

PASSAGES, CHANGED = 5000, 50
SPOT_CHECKS = 3
LONGEST = 256  # tokens that the model reads of a text


def passages():
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if {"site-packages", "test", "tests"}.isdisjoint(path.parts):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    paragraphs = (ast.get_docstring(node) or "").split("\n\n")
                    found |= dict.fromkeys(text for text in paragraphs if 40 <= len(text.strip()) <= 400)
        if len(found) >= PASSAGES:
            return list(found)[:PASSAGES]
    raise AssertionError(f"only {len(found)} passages")


def write_table(path, texts):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("Id", "Text"), *enumerate(texts)])


def saved_bytes(out):
    return sum(path.stat().st_size for path in out.parent.glob(f"{out.name}.partial*"))


async def test_an_interrupted_job_gives_the_same_vectors_and_a_second_pays_only_for_changes(tmp_path):
    texts, table = passages(), tmp_path / "in.csv"

    def start(out, **variables):
        variables |= MODELS | {"ROTATOR_STATE_DIR": str(tmp_path / "state")}
        return Program().start(ROTATOR, "embed", table, "--model", LOCAL, "--out", tmp_path / out, **variables)

    async def finish(out, **variables):
        command = await start(out, **variables)
        assert await asyncio.wait_for(command.process.wait(), 900) == await command.wait() == 0, command.output
        return np.load(tmp_path / out), int(re.search(r"(\d+) tokens", command.output)[1])

    write_table(table, texts)
    unbroken, tokens = await finish("unbroken.npy")
    assert unbroken.shape == (PASSAGES, 384)

    stopped = await start("resumed.npy", ROTATOR_CACHE_MB="0")
    await until(lambda: saved_bytes(tmp_path / "resumed.npy") >= unbroken.nbytes / 2, 200)
    stopped.process.send_signal(signal.SIGINT)
    assert await stopped.wait() == 130 and "same command to resume" in stopped.output
    resumed, tokens_in_two_runs = await finish("resumed.npy", ROTATOR_CACHE_MB="0")
    np.testing.assert_allclose(resumed, unbroken, atol=1e-5)  # a batch's padding moves the last digits
    assert tokens_in_two_runs == tokens

    changed = np.arange(PASSAGES) % (PASSAGES // CHANGED) == 0
    write_table(table, [f"Edit {n}" if changed[n] else text for n, text in enumerate(texts)])
    again, tokens_again = await finish("again.npy")
    assert np.array_equal(np.abs(again - unbroken).max(axis=1) > 1e-5, changed)
    print(f"{tokens} tokens at first, and {tokens_again} after {CHANGED} rows changed")
    assert 4 * CHANGED <= tokens_again <= 6 * CHANGED + SPOT_CHECKS * LONGEST
