"""`rotator embed` against a provider that refuses, limits and fails."""

import json
from pathlib import Path

import numpy as np
import pytest

from rotator import ProviderError
from rotator.jobs import runner
from rotator.jobs.embed import EmbedWork
from tests import tiny_model
from tests.jobs.files import Till, assert_vectors, read_json_lines, texts, write_lines
from tests.provider import REVOKED, embedded, error, limited, reply

LINES = texts(300)
FLAGGED = error(400, "Input was flagged.")


def refusing_poison(asked):
    return FLAGGED if any("poison" in text for text in asked) else None


def test_a_local_model_with_its_options(embed, monkeypatch, tmp_path):
    lines = ["red cat", "dog", "red cat"]
    write_lines("in.jsonl", [{"body": text} for text in lines])
    folder = tiny_model.build(tmp_path / "tiny", prompts={"query": "query: "})
    monkeypatch.setenv("ROTATOR_LOCAL_MODELS", str(folder))
    embed("in.jsonl", "--field=body", "--dimensions=4", "--prompt-name=query", model=f"local/{folder}")
    wanted = [tiny_model.unit(tiny_model.expected(f"query : {text}")[:4]) for text in lines]
    np.testing.assert_allclose(np.load("v.npy"), wanted, atol=1e-5)


def test_a_refused_line_is_named_and_once_mended_nothing_is_paid_twice(embed, upstream):
    lines, till = texts(3000), Till(upstream, refusing_poison)
    write_lines("in.txt", [*lines[:1500], "poison", *lines[1501:]])
    output = embed("in.txt", "--input-type=document", status=1)
    assert "in.txt, line 1501:" in output and "Input was flagged" in output
    assert f"Saved {len(till.paid)} of 3000 rows" in output and not Path("v.npy").exists()
    assert upstream.calls[0].body["input_type"] == "document"
    write_lines("in.txt", lines)
    embed("in.txt", "--input-type=document")
    assert_vectors(lines)
    assert sorted(till.paid) == sorted(lines)
    assert [path.name for path in Path().glob("v.*")] == ["v.npy"]


def test_refused_rows_are_set_aside_with_their_reasons(embed, upstream):
    bad, till = (0, 150, 151, 299), Till(upstream, refusing_poison)
    lines = [f"poison {number}" if number in bad else text for number, text in enumerate(LINES)]
    write_lines("in.jsonl", [{"id": f"d{number}", "text": text} for number, text in enumerate(lines)])
    assert "Skipped 4 of them" in embed("in.jsonl", "--skip-bad", "--id-field=id")
    assert_vectors([None if "poison" in text else text for text in lines])
    skipped = read_json_lines("v.npy.skipped.jsonl")
    assert [(row["row"], row["id"], row["text"]) for row in skipped] == [(n, f"d{n}", f"poison {n}") for n in bad]
    assert all("Input was flagged" in row["reason"] for row in skipped)
    assert len(till.paid) == len(set(till.paid)) == 296


@pytest.mark.parametrize(
    ("step", "cause"),
    [(error(404, "No such model", code="model_not_found"), "not found"), (REVOKED, "key"), (FLAGGED, "flagged")],
)
def test_skipping_does_not_hide_a_fault_that_every_row_shares(embed, upstream, step, cause):
    upstream.script["*"] = step
    write_lines("in.txt", texts(5000))
    assert cause in embed("in.txt", "--skip-bad", status=1)
    assert len(upstream.calls) < 600 and not list(Path().glob("v.*"))


def test_a_row_that_fails_for_now_is_not_skipped_but_left_for_the_next_run(embed, upstream, monkeypatch):
    monkeypatch.setattr(runner, "PAUSES", (0,))
    till = Till(upstream, lambda asked: error(503, headers={"retry-after": "600"}) if len(till.paid) >= 32 else None)
    write_lines("in.txt", LINES[:40])
    assert "Saved 32 of 40 rows. Run the same command" in embed("in.txt", "--skip-bad", status=1)
    assert not Path("v.npy").exists()


def test_rows_that_failed_together_are_tried_again_alone(embed, upstream, monkeypatch):
    send, sizes = EmbedWork.send, []

    async def fail_with_the_first_row(work, context, batcher, tasks, answered):
        sizes.append(len(tasks))
        if any(task.number == 0 for task in tasks):
            raise ProviderError("It broke.")
        await send(work, context, batcher, tasks, answered)

    monkeypatch.setattr(runner, "PAUSES", (0, 0))
    monkeypatch.setattr(EmbedWork, "send", fail_with_the_first_row)
    write_lines("in.txt", LINES[:40])
    assert "Saved 39 of 40 rows" in embed("in.txt", status=1) and sizes[0] > 1


def test_a_spent_quota_keeps_the_rows_that_it_paid_for(embed, upstream, monkeypatch):
    monkeypatch.setenv("MOCK_EMBED_BATCH", "4")
    till = Till(upstream, lambda asked: limited(3000) if len(till.paid) + len(asked) > 100 else None)
    write_lines("in.txt", LINES)
    output = embed(status=1)
    assert f"Saved {len(till.paid)} of 300 rows. Run the same command in 0:" in output and len(till.paid) > 96
    monkeypatch.setenv("MOCK_API_KEY", "fresh")
    till.gate = lambda asked: None
    assert f"{sum(len(text) + 1 for text in LINES)} tokens" in embed()
    assert_vectors(LINES)
    assert sorted(till.paid) == sorted(LINES)


@pytest.fixture
def unfinished(embed, upstream):
    till = Till(upstream, refusing_poison)
    write_lines("in.txt", [*LINES, "poison"])
    embed(status=1)
    write_lines("in.txt", LINES)
    return till


def test_rows_may_be_moved_added_and_dropped_between_runs(embed, unfinished):
    lines = ["new", *reversed(LINES[10:])]
    write_lines("in.txt", lines)
    embed()
    assert_vectors(lines)
    assert len(unfinished.paid) == len(set(unfinished.paid))


def test_what_is_saved_holds_no_text_and_cannot_be_taken_for_the_output(unfinished):
    assert not any(b"text 1" in path.read_bytes() for path in Path().glob("v.*"))
    with pytest.raises(ValueError):
        np.load("v.npy.partial")


def test_one_output_never_mixes_models_or_parameters(embed, unfinished, upstream):
    assert "the earlier run used" in embed(model="mock/other", status=2)
    assert "the earlier run used" in embed("in.txt", "--dimensions=4", status=2)
    write_lines("in.txt", [*LINES, "one more"])
    upstream.script["*"] = lambda call: reply(embedded(call.body | {"dimensions": 4}))(call)
    assert "no longer 8 wide" in embed(status=1)


def test_an_alias_that_is_edited_between_runs_does_not_resume(embed, upstream, monkeypatch):
    Till(upstream, refusing_poison)
    write_lines("in.txt", [*LINES, "poison"])
    monkeypatch.setenv("ROTATOR_ALIASES", json.dumps({"small": ["mock/e"]}))
    embed(model="small", status=1)
    monkeypatch.setenv("ROTATOR_ALIASES", json.dumps({"small": ["mock/other"]}))
    assert "the earlier run used" in embed(model="small", status=2)


@pytest.mark.parametrize("name", ["v.npy", "v.npy.partial"])
def test_a_file_that_is_not_the_jobs_is_left_alone(embed, upstream, name):
    write_lines("in.txt", LINES)
    Path(name).write_text("precious " * 100)
    assert name in embed(status=2)
    assert Path(name).read_text() == "precious " * 100 and upstream.calls == []


def test_a_second_job_pays_only_for_the_rows_that_changed(embed, upstream, monkeypatch):
    monkeypatch.delenv("ROTATOR_CACHE_MB")
    write_lines("in.txt", lines := texts(1000))
    embed(out="first.npy")
    till, changed = Till(upstream), [f"new {number}" for number in range(10)]
    lines[::100] = changed
    write_lines("in.txt", lines)
    embed()
    assert_vectors(lines)
    assert set(changed) <= set(till.paid) and len(till.paid) <= 10 + 3  # with the spot check


def test_texts_go_in_few_calls_and_the_total_is_priced(embed, upstream, monkeypatch):
    monkeypatch.setenv("ROTATOR_PROVIDERS", json.dumps({"mock": {"models": {"e": {"price": {"input": 100}}}}}))
    monkeypatch.setenv("MOCK_EMBED_BATCH", "256")
    write_lines("in.txt", lines := texts(5000))
    tokens = sum(len(text) + 1 for text in lines)
    output = embed()
    assert f"{tokens} tokens" in output and f"cost ${tokens / 10_000:.2f}" in output
    assert len(upstream.calls) < 100
