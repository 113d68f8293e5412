"""`rotator batch` reads and writes the formats of OpenAI's Batch API."""

import asyncio
import gzip
import json
import re
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from rotator import NoUsableKeyError, ProviderError, RateLimitError
from rotator.jobs import model_backoff, runner
from tests.harness import TEXT
from tests.jobs.files import Till, read_json_lines, replies, request, write_lines
from tests.provider import REVOKED, after, error, limited, vector

NAMES = [f"q{number}" for number in range(60)]
ANSWERS = [(name, name.upper()) for name in NAMES]
DAILY = "Rate limit reached on requests per day (RPD)."


@pytest.fixture
def batch(rotator):
    write_lines("in.jsonl", map(request, NAMES))
    return lambda *options, file="in.jsonl", **expected: rotator("batch", file, "--out=out.jsonl", *options, **expected)


def test_each_route_is_answered_in_openais_output_format(batch, upstream):
    embedding = {"custom_id": "e", "method": "POST", "url": "/v1/embeddings", "body": {"model": "mock/e", "input": "x"}}
    response = {"custom_id": "r", "method": "POST", "url": "/v1/responses", "body": {"model": "mock/m", "input": "x"}}
    write_lines("in.jsonl", [request("c", stream=True, temperature=0.5), embedding, response])
    assert "3 answered, 0 failed, 22 tokens" in batch()
    rows = read_json_lines("out.jsonl")
    assert [list(row) for row in rows] == [["id", "custom_id", "response", "error"]] * 3
    assert [(row["custom_id"], row["response"]["status_code"], row["error"]) for row in rows] == [
        (name, 200, None) for name in "cer"
    ]
    assert len({row["id"] for row in rows}) == len({row["response"]["request_id"] for row in rows}) == 3
    chat, vectors, answer = (row["response"]["body"] for row in rows)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == TEXT
    assert CreateEmbeddingResponse.model_validate(vectors).data[0].embedding == pytest.approx(vector("x").tolist())
    assert answer["output"][-1]["content"][0]["text"] == TEXT
    assert 0.5 in [call.body.get("temperature") for call in upstream.calls]
    assert [path.name for path in Path().glob("out.*")] == ["out.jsonl"]


def test_rows_keep_their_order_and_use_every_key_up_to_its_limit(batch, upstream, monkeypatch):
    monkeypatch.setenv("MOCK_API_KEY_2", "b")
    monkeypatch.setenv("MOCK_CONCURRENCY", "10")
    full = asyncio.Event()

    def hold_until_full(asked):
        if sum(upstream.open.values()) == 20:
            full.set()
        return after(full, after(0.05) if asked == ["q0"] else None)

    Till(upstream, hold_until_full)
    batch()
    assert replies() == ANSWERS and upstream.most_open == {"a": 10, "b": 10}


def test_one_bad_row_is_one_error_row_and_can_be_mended_alone(batch, upstream):
    till = Till(upstream, lambda asked: error(400, "Too long.") if asked == ["refused"] else None)
    bad = {
        "bad JSON": "{oops",
        "not a JSON object": "[1]",
        "needs a 'custom_id'": {"url": "/v1/chat/completions", "body": {}},
        "same 'custom_id'": request("q0"),
        "'method' must be POST": request("get") | {"method": "GET"},
        "'url' must be": request("url") | {"url": "/admin/keys"},
        "needs a 'body'": request("body") | {"body": None},
        "messages": request("messages", messages=None),
        "Too long": request("refused"),
    }
    write_lines("in.jsonl", [request("q0"), *bad.values(), "", request("q1")])
    assert "2 answered, 9 failed" in batch()
    first, *failed, last = read_json_lines("out.jsonl")
    assert (first["error"], last["error"]) == (None, None)
    assert [cause for cause, row in zip(bad, failed, strict=True) if cause not in row["error"]["message"]] == []
    assert failed[0]["response"] is None and "line 2" in failed[0]["error"]["message"]
    assert failed[-1]["response"]["status_code"] == 400 and "error" in failed[-1]["response"]["body"]
    write_lines("in.jsonl", map(request, NAMES[:3]))
    batch()
    assert replies() == ANSWERS[:3] and sorted(till.paid) == NAMES[:3]


def test_the_same_prompt_under_two_ids_is_sampled_twice(batch, upstream):
    write_lines("in.jsonl", [request("q"), request("q") | {"custom_id": "again"}])
    batch()
    assert len(upstream.calls) == 2


def test_a_compressed_file_from_windows_on_standard_input(batch, upstream):
    Till(upstream)
    content = b"\xef\xbb\xbf" + Path("in.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n")
    batch(file="-", stdin=gzip.compress(content))
    assert replies() == ANSWERS


def test_a_file_in_another_format_is_refused_whole(batch):
    Path("in.jsonl").write_text(json.dumps(request("q"), indent=2))
    assert "Put one object on each line" in batch(status=2)
    assert not list(Path().glob("out.*"))


def test_an_output_is_replaced_only_by_one_that_keeps_its_answers(batch, upstream):
    batch()
    whole = Path("out.jsonl").read_bytes()
    batch()
    assert len(upstream.calls) == 60 and Path("out.jsonl").read_bytes() == whole
    write_lines("in.jsonl", [request("other")])
    assert "already exists" in batch(status=2)
    assert Path("out.jsonl").read_bytes() == whole


def test_a_row_that_fails_for_now_is_tried_again_and_then_left_for_the_next_run(batch, upstream, monkeypatch):
    monkeypatch.setattr(runner, "PAUSES", (0, 0))
    tries, down = [], error(500, headers={"retry-after": "600"})

    def failing(asked):
        tries.extend(asked)
        return down if asked == ["q7"] or (asked == ["q8"] and tries.count("q8") == 1) else None

    till = Till(upstream, failing)
    assert "Run the same command to try them again" in batch(status=1)
    assert replies() == [(name, None if name == "q7" else answer) for name, answer in ANSWERS]
    till.gate = lambda asked: None
    batch()
    assert replies() == ANSWERS and sorted(till.paid) == sorted(NAMES)


def test_a_model_with_no_usable_key_does_not_stop_the_others(batch, upstream, monkeypatch):
    monkeypatch.setenv("DEAD_API_BASE", upstream.url)
    monkeypatch.setenv("DEAD_API_KEY", "gone")
    Till(upstream)
    upstream.script["gone"] = REVOKED
    write_lines("in.jsonl", [*(request(f"x{n}", model="dead/m") for n in range(100)), *map(request, NAMES)])
    assert "60 answered, 100 failed" in batch(status=1)
    assert replies()[100:] == ANSWERS
    assert {row["error"]["code"] for row in read_json_lines("out.jsonl")[:100]} == {"no_usable_key"}


@pytest.mark.parametrize("queue_wait", ["0", "30"], ids=["longer than a caller waits", "in the pool's queue"])
def test_it_waits_out_a_spent_quota_and_says_until_when(batch, upstream, monkeypatch, queue_wait):
    monkeypatch.setenv("ROTATOR_MAX_WAIT", queue_wait)
    monkeypatch.setattr(runner, "NOTICEABLE_WAIT", 0.05)
    resets = []

    def quota(asked):
        if len(till.paid) < 40:
            return None
        resets.append(time.time() + 1)
        return error(429, DAILY, {"retry-after": "1"}) if time.time() < resets[0] else None

    till = Till(upstream, quota)
    until = re.search(r"Waiting for \S+ until (\S+ \S+)", batch())
    assert abs(datetime.fromisoformat(until[1]).astimezone(UTC).timestamp() - resets[0]) < 5
    assert replies() == ANSWERS and sorted(till.paid) == sorted(NAMES)


def test_with_a_limit_on_waiting_it_writes_what_it_has(batch, upstream):
    till = Till(upstream, lambda asked: limited(3000) if len(till.paid) >= 40 else None)
    assert "40 answered, 20 failed" in batch("--max-wait=60", status=1)
    assert {row["response"]["status_code"] for row in read_json_lines("out.jsonl")} == {200, 429}


def test_a_job_waits_for_a_quota_only_as_long_as_it_may_and_asks_again_meanwhile():
    patient, hasty = model_backoff.ModelBackoff(float("inf")), model_backoff.ModelBackoff(300)
    patient.limited(spent := RateLimitError("Spent.", retry_after=80_000), 10)
    hasty.limited(spent, 10)
    assert (patient.resumes_at, patient.expected_at, patient.final_error) == (130, 80_010, None)
    assert hasty.final_error is spent
    patient.failed(dead := NoUsableKeyError("Revoked."), 0, 0)
    assert patient.final_error is dead


@pytest.mark.parametrize(
    ("has_answered", "seconds"),
    [(True, model_backoff.MAX_OUTAGE_SECONDS), (False, model_backoff.MAX_STARTUP_OUTAGE_SECONDS)],
)
def test_a_job_probes_an_outage_ever_less_often_and_then_gives_up(has_answered, seconds):
    job, now, tries = model_backoff.ModelBackoff(float("inf")), 0, 0
    if has_answered:
        job.answered()
    while not job.final_error:
        now, tries = max(now, job.resumes_at), tries + 1
        job.failed(ProviderError("Down."), now, now)
    assert seconds - model_backoff.MAX_PAUSE_SECONDS <= now <= seconds and tries < 50
