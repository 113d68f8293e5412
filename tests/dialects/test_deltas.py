import copy
import random

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rotator.dialects.deltas import assemble_stream
from rotator.errors import StreamError

HEAD = {"id": "c1", "object": "chat.completion.chunk", "created": 7, "model": "m"}
USAGE = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}
SIGNATURE = {"google": {"thought_signature": "sig"}}


def chunk(finish=None, index=0, **delta):
    return HEAD | {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def message(*deltas):
    return assemble_stream([*(chunk(**delta) for delta in deltas), chunk("stop")])["choices"][0]["message"]


def call(id_, name, arguments, **more):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def cut(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(5)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def interleave(rng, queues):
    """Every queue starts, in order, as hosts do it; after that any may come next."""
    merged = [queue.pop(0) for queue in queues]
    while queues := [queue for queue in queues if queue]:
        merged.append(rng.choice(queues).pop(0))
    return merged


def random_choice(rng, index):
    whole = {"index": index, "logprobs": None, "message": {"role": "assistant", "content": None}}
    chunks = [chunk(index=index, role="assistant")]
    kind = rng.choice(["content", "refusal", "tool_calls"])
    for key in ["reasoning_content"] * rng.randrange(2) + [kind] * (kind != "tool_calls"):
        whole["message"][key] = text = "".join(rng.choices('ab "é😀\n', k=rng.randrange(1, 30)))
        for piece in cut(rng, text):
            chunks.append(chunk(index=index, **{key: piece}))
            if key == "content":
                entry = {"token": piece, "logprob": -rng.random(), "top_logprobs": []}
                chunks[-1]["choices"][0]["logprobs"] = {"content": [entry]}
                whole["logprobs"] = whole["logprobs"] or {"content": []}
                whole["logprobs"]["content"].append(entry)
    if kind == "tool_calls":
        calls = [call(f"id{n}", f"f{n}", f'{{"x": {rng.random()}}}') for n in range(rng.randrange(1, 4))]
        whole["message"]["tool_calls"] = calls
        queues = [
            [call(f"id{n}", f"f{n}", "", index=n)]
            + [{"index": n, "function": {"arguments": p}} for p in cut(rng, one["function"]["arguments"])]
            for n, one in enumerate(calls)
        ]
        chunks += [chunk(index=index, tool_calls=[part]) for part in interleave(rng, queues)]
    whole["finish_reason"] = "tool_calls" if kind == "tool_calls" else "stop"
    return whole, [*chunks, chunk(whole["finish_reason"], index)]


def random_stream(seed):
    rng = random.Random(seed)
    choices, queues = zip(*(random_choice(rng, index) for index in range(rng.randrange(1, 4))), strict=True)
    whole = HEAD | {"object": "chat.completion", "choices": list(choices), "usage": USAGE}
    return whole, [*interleave(rng, queues), HEAD | {"choices": [], "usage": USAGE}]


def test_any_split_of_a_completion_adds_up_to_it_and_is_left_unchanged():
    for seed in range(200):
        whole, chunks = random_stream(seed)
        before = copy.deepcopy(chunks)
        assert assemble_stream(iter(chunks)) == whole, seed
        assert chunks == before, seed


def test_a_stream_cut_anywhere_before_its_last_finish_is_an_error():
    for seed in range(20):
        _, chunks = random_stream(seed)
        for end in range(len(chunks) - 1):
            with pytest.raises(StreamError, match="ended before"):
                assemble_stream(chunks[:end])


def test_sdk_objects_add_up_to_what_the_sdk_makes_of_them():
    for seed in range(15):
        objects = [ChatCompletionChunk.model_validate(item) for item in random_stream(seed)[1]]
        ours = ChatCompletion.model_validate(assemble_stream(objects)).model_dump(exclude_none=True)
        state = ChatCompletionStreamState()
        for item in objects:
            state.handle_chunk(item)
        theirs = state.get_final_completion().model_dump(exclude_none=True)
        for choice in theirs["choices"]:
            for one in choice["message"].get("tool_calls", ()):
                one.pop("index", None)
        assert ours == theirs, seed


def test_the_result_shares_nothing_with_the_input():
    chunks = [chunk("stop", annotations=[{"url": "a"}], extra_content=SIGNATURE) | {"usage": dict(USAGE)}]
    before = copy.deepcopy(chunks)
    whole = assemble_stream(chunks)
    whole["usage"].clear()
    whole["choices"][0]["message"]["annotations"][0].clear()
    whole["choices"][0]["message"]["extra_content"]["google"].clear()
    assert chunks == before


def test_done_stands_in_for_a_finish_reason_but_not_for_a_reply():
    choice = assemble_stream([chunk(content="hi")], done=True)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("hi", None)
    with pytest.raises(StreamError):
        assemble_stream([HEAD | {"choices": []}], done=True)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"error": {"message": "overloaded"}}, "overloaded"),
        ({"error": "out of memory"}, "out of memory"),
        (chunk("stop") | {"x_groq": {"error": "over_capacity"}}, "over_capacity"),
        (chunk("error"), "reported an error"),
        ("text", "malformed"),
        ({"choices": [3]}, "malformed"),
        (chunk(content={"a": 1}), "malformed"),
    ],
)
def test_a_bad_chunk_is_an_error_even_in_a_finished_stream(bad, words):
    with pytest.raises(StreamError, match=words):
        assemble_stream([chunk("stop", content="hi"), bad], done=True)


def test_repeated_role_id_name_and_finish_reason_are_set_once():
    deltas = [{"role": "assistant", "tool_calls": [call("a", "f", part, index=0)]} for part in "{}"]
    chunks = [chunk(content="", **deltas[0]), chunk("tool_calls", **deltas[1]), chunk("stop")]
    choice = assemble_stream(chunks)["choices"][0]
    assert choice["finish_reason"] == "tool_calls"
    assert choice["message"] == {"role": "assistant", "content": None, "tool_calls": [call("a", "f", "{}")]}


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_calls_with_no_useful_index_stay_apart_and_keep_a_lone_signature(index):
    parts = [call("a", "f", "{"), {"function": {"arguments": "}"}}, {"extra_content": SIGNATURE}]
    got = message(*({"tool_calls": [part | index]} for part in [*parts, call("b", "f", "[]")]))
    assert got["tool_calls"] == [call("a", "f", "{}", extra_content=SIGNATURE), call("b", "f", "[]")]


def test_calls_with_neither_index_nor_id_start_at_each_name():
    calls = [call("", "f", "{}"), call("", "f", "[]")]
    assert message({"tool_calls": calls})["tool_calls"] == calls


def test_calls_with_no_index_may_interleave_by_id():
    parts = [call("a", "f", "{"), call("b", "g", "[]"), {"id": "a", "function": {"arguments": "}"}}]
    assert message({"tool_calls": parts})["tool_calls"] == [call("a", "f", "{}"), call("b", "g", "[]")]


def test_choices_and_calls_come_out_in_index_order():
    parts = [call("b", "g", "", index=1), call("a", "f", "", index=0)]
    choices = assemble_stream([chunk("stop", 1), chunk("tool_calls", tool_calls=parts)])["choices"]
    assert [choice["index"] for choice in choices] == [0, 1]
    assert [one["id"] for one in choices[0]["message"]["tool_calls"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ({"usage": USAGE}, {"usage": None}),
        ({"usage": USAGE | {"completion_tokens": 1}}, {"usage": USAGE}),
        ({"x_groq": {"id": "r"}}, {"x_groq": {"usage": USAGE}}),
    ],
)
def test_the_last_usage_wins_wherever_it_comes(first, last):
    assert assemble_stream([chunk(content="a") | first, chunk("stop") | last])["usage"] == USAGE


def test_azure_chunks_with_no_id_choices_or_delta():
    first = {"id": "", "model": "", "created": 0, "object": "", "choices": [], "prompt_filter_results": [1]}
    verdict = {"choices": [{"index": 0, "content_filter_results": {"hate": {"filtered": False}}}]}
    whole = assemble_stream([first, chunk("stop", content="a") | {"obfuscation": "x"}, verdict])
    assert whole.pop("choices")[0]["content_filter_results"] == {"hate": {"filtered": False}}
    assert whole == HEAD | {"object": "chat.completion", "prompt_filter_results": [1]}


def test_content_that_mixes_parts_and_strings():
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    pieces = ["", [thinking("h")], "", [thinking("m")], "Y", "es"]
    got = message(*({"content": piece} for piece in pieces))
    assert got["content"] == [thinking("hm"), {"type": "text", "text": "Yes"}]
    got = message({"content": "a"}, {"content": [{"type": "text", "text": "b"}]})
    assert got["content"] == [{"type": "text", "text": "ab"}]


def test_reasoning_details_join_text_but_never_signed_or_encrypted_blocks():
    def text(value, **more):
        return {"type": "reasoning.text", "index": 0, "format": "v1", "text": value, **more}

    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "xy"]
    parts = [text("a"), text("b"), text("", signature="s"), text("c"), text("d", index=1), *sealed]
    got = message(*({"reasoning": "r", "reasoning_details": [part]} for part in parts))
    assert got["reasoning_details"] == [text("ab", signature="s"), text("c"), text("d", index=1), *sealed]
    assert got["reasoning"] == "r" * len(parts)


def test_legacy_text_and_logprobs():
    def legacy(text, tokens, scores, finish):
        logprobs = {"tokens": tokens, "token_logprobs": scores}
        choice = {"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish}
        return HEAD | {"object": "text_completion", "choices": [choice]}

    chunks = [legacy("a", ["a"], [None], None), legacy("b", ["b"], [-1.0], "length")]
    assert assemble_stream(chunks) == legacy("ab", ["a", "b"], [None, -1.0], "length")
