"""A scripted model that streams one answer on any wire, and that obeys, starts again or wanders when it is cut."""

import itertools
import json
import re
from typing import NamedTuple

from tests.provider import DONE, chunk, stream

_numbers = itertools.count()


class Said(NamedTuple):
    """An answer. Each call is its arguments for the tool `weather`, as text."""

    thoughts: str = ""
    text: str = ""
    calls: tuple[str, ...] = ()


def pieces(text, size=11):
    return [text[start : start + size] for start in range(0, len(text), size)]


def _chat(said, tag, size):
    deltas = [{"role": "assistant", "content": ""}, *({"reasoning_content": one} for one in pieces(said.thoughts))]
    deltas += [{"content": one} for one in pieces(said.text, size)]
    for index, call in enumerate(said.calls):
        function = {"name": "weather", "arguments": ""}
        deltas.append({"tool_calls": [{"index": index, "id": f"c{index}", "type": "function", "function": function}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": one}}]} for one in pieces(call)]
    usage = {"prompt_tokens": 100, "completion_tokens": 50 * any(said)}
    events = [*map(chunk, deltas), chunk(finish="tool_calls" if said.calls else "stop"), chunk(choices=[], usage=usage)]
    return [*(event | {"id": f"chatcmpl-{tag}"} for event in events), DONE]


def _messages(said, tag, size):
    blocks = []
    if said.thoughts:
        deltas = [{"type": "thinking_delta", "thinking": one} for one in pieces(said.thoughts)]
        signature = {"type": "signature_delta", "signature": "c2lnbmVk"}
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signature]))
    if said.text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": x} for x in pieces(said.text, size)])
        )
    for index, call in enumerate(said.calls):
        deltas = [{"type": "input_json_delta", "partial_json": one} for one in pieces(call)]
        blocks.append(({"type": "tool_use", "id": f"c{index}", "name": "weather", "input": {}}, deltas))
    message = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [{"type": "message_start", "message": message | {"usage": {"input_tokens": 100, "output_tokens": 0}}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"delta": {"stop_reason": "tool_use" if said.calls else "end_turn"}}
    return [
        *events,
        {"type": "message_delta", **ending, "usage": {"output_tokens": 50 * any(said)}},
        {"type": "message_stop"},
    ]


def _responses(said, tag, size):
    events, output = [], []

    def add(item, steps, **filled):
        place = {"item_id": item["id"], "output_index": len(output)}
        events.append(("output_item.added", {"output_index": len(output), "item": item}))
        events.extend((kind, place | fields) for kind, fields in steps)
        events.append(("output_item.done", {"output_index": len(output), "item": item | filled}))
        output.append(item | filled)

    def part_steps(part_kind, text_kind, part, index, size):
        steps = [(f"{part_kind}.added", {"part": part | {"text": ""}})]
        steps += [(f"{text_kind}.delta", {"delta": one, "logprobs": []}) for one in pieces(part["text"], size)]
        steps += [(f"{text_kind}.done", {"text": part["text"], "logprobs": []}), (f"{part_kind}.done", {"part": part})]
        return [(kind, fields | {index: 0}) for kind, fields in steps]

    if said.thoughts:
        part = {"type": "summary_text", "text": said.thoughts}
        steps = part_steps("reasoning_summary_part", "reasoning_summary_text", part, "summary_index", 11)
        add({"type": "reasoning", "id": f"rs_{tag}", "summary": []}, steps, summary=[part], encrypted_content="sealed")
    if said.text:
        part = {"type": "output_text", "text": said.text, "annotations": []}
        message = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "status": "in_progress", "content": []}
        add(message, part_steps("content_part", "output_text", part, "content_index", size), content=[part])
    for index, call in enumerate(said.calls):
        item = {
            "type": "function_call",
            "id": f"fc_{index}",
            "call_id": f"c{index}",
            "name": "weather",
            "arguments": "",
        }
        add(item, [("function_call_arguments.delta", {"delta": one}) for one in pieces(call)], arguments=call)
    response = {"id": f"resp_{tag}", "object": "response", "created_at": 1, "model": "m", "output": []}
    usage = {"input_tokens": 100, "output_tokens": 50 * any(said), "input_tokens_details": {}}
    events.insert(0, ("created", {"response": response | {"status": "in_progress"}}))
    events.append(("completed", {"response": response | {"status": "completed", "output": output, "usage": usage}}))
    return [{"type": f"response.{kind}", "sequence_number": n, **fields} for n, (kind, fields) in enumerate(events)]


def _gemini(said, tag, size):
    parts = [{"text": one, "thought": True} for one in pieces(said.thoughts)]
    parts += [{"text": one} for one in pieces(said.text, size)]
    parts += [{"functionCall": {"name": "weather", "args": json.loads(call)}} for call in said.calls]
    events = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 50 * any(said)}
    events.append({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})
    return [event | {"responseId": f"r{tag}"} for event in events]


def events_on(wire, said, size=11):
    """The stream, under an id of its own. Its text comes `size` characters at a time."""
    write = {"chat": _chat, "messages": _messages, "responses": _responses, "gemini": _gemini}[wire]
    return write(said, next(_numbers), size)


def turns_of(call):
    """The texts of a request's turns, but for a system prompt."""
    turns = call.body.get("messages") or call.body.get("input") or call.body["contents"]
    contents = [turns] if isinstance(turns, str) else [turn.get("content") or turn.get("parts") for turn in turns]
    return [one if isinstance(one, str) else "".join(part.get("text", "") for part in one) for one in contents]


def obeys(said, turns):
    """Repeats the end of its turn that the user quotes and goes on, or goes on from a turn that was left open."""
    if len(turns) == 1:
        return said
    written = turns[1]
    start = len(written) if len(turns) == 2 else next(n for n in range(len(written)) if written[n:] in turns[2])
    return said._replace(thoughts="Where was I?", text=said.text[start:])


def starts_again(said, turns):
    return said


def wanders(said, turns):
    return Said(said.thoughts, "Pardon me, here is something else that I could say instead.", ('{"city": "Rome"}',))


class Model:
    """A provider's step. The first call for the model `cut-N` is cut after N events; later ones get `behaviour`."""

    def __init__(self, wire, said, behaviour=obeys):
        self.wire, self.said, self.behaviour, self.calls = wire, said, behaviour, {}

    async def __call__(self, call):
        name = call.body.get("model") or re.search(r"models/(.*):", call.path)[1]
        calls = self.calls.setdefault(name, [])
        calls.append(call)
        if len(calls) == 1:
            count = int(name.removeprefix("cut-")) if name.startswith("cut-") else None
            return await stream(*events_on(self.wire, self.said)[:count])(call)
        return await stream(*events_on(self.wire, self.behaviour(self.said, turns_of(call)), size=7))(call)
