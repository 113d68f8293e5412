"""What a client would make of a reply in each dialect. Shares no code with the translator that it checks."""

import json
import re
from dataclasses import dataclass, field

CHAT_STOPS = {"length": "length", "model_length": "length", "content_filter": "filtered"}
MESSAGES_STOPS = {"max_tokens": "length", "model_context_window_exceeded": "length", "refusal": "filtered"}
MESSAGES_STOPS["pause_turn"] = "length"
GEMINI_BLOCKS = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|MODEL_ARMOR|LANGUAGE")
BUILT_IN_CALLS = {"local_shell_call": "action", "computer_call": "action", "apply_patch_call": "operation"}
INLINE_IMAGE = re.compile(r"!\[image\]\(data:[^)]*\)")


@dataclass
class Heard:
    """`stop` is None if the reply never said that it had ended."""

    text: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments]
    stop: str | None = None
    failed: bool = False


def events_in(body):
    """A stream's events, or None for a whole reply."""
    if body.lstrip().startswith(("{", "[")):
        return None
    data = [line[5:].strip() for line in re.split(r"\r?\n", body) if line.startswith("data:")]
    return [json.loads(item) for item in data if item.startswith("{")]


def hear(dialect, body):
    events = events_in(body)
    heard = Heard()
    if events is None:
        WHOLE[dialect](heard, json.loads(body))
    else:
        STREAMED[dialect](heard, events)
    heard.failed = any(event.get("error") or event.get("type") == "response.failed" for event in events or ())
    heard.text = INLINE_IMAGE.sub("", heard.text)
    heard.calls = [[name, parsed(arguments)] for name, arguments in heard.calls]
    if heard.stop == "stop" and heard.calls:
        heard.stop = "tool_calls"
    return heard


def all_said(body):
    """Reasoning and text together, in any dialect."""
    pieces = []

    def collect(fields):
        said = (fields.get(name) for name in ("reasoning_content", "thinking", "delta", "text"))
        pieces.extend(piece for piece in said if isinstance(piece, str))

    json.loads(json.dumps(events_in(body) or json.loads(body)), object_hook=collect)
    return "".join(pieces)


def parsed(arguments):
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        value = json.loads(arguments or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}


def chat_said(heard, said):
    content = said.get("content") or (said.get("audio") or {}).get("transcript") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    heard.text += content + (said.get("refusal") or "")


def chat_whole(heard, reply):
    for choice in reply["choices"][:1]:
        chat_said(heard, choice["message"])
        calls = choice["message"].get("tool_calls") or ()
        heard.calls = [[call["function"]["name"], call["function"].get("arguments")] for call in calls]
        heard.stop = CHAT_STOPS.get(choice.get("finish_reason"), "stop")


def chat_streamed(heard, events):
    by_index = {}
    for choice in (choice for event in events for choice in (event.get("choices") or ())[:1]):
        delta = choice.get("delta") or {}
        chat_said(heard, delta)
        for piece in delta.get("tool_calls") or ():
            function = piece.get("function") or {}
            if function.get("name") and (piece.get("id") or piece.get("index") not in by_index):
                heard.calls.append([function["name"], ""])
                by_index[piece.get("index")] = heard.calls[-1]
            if function.get("arguments"):
                by_index[piece.get("index")][1] += function["arguments"]
        if choice.get("finish_reason"):
            heard.stop = CHAT_STOPS.get(choice["finish_reason"], "stop")


def messages_whole(heard, reply):
    heard.text += "".join(block["text"] for block in reply["content"] if block["type"] == "text")
    heard.calls += [[block["name"], block["input"]] for block in reply["content"] if block["type"] == "tool_use"]
    if reply.get("stop_reason"):
        heard.stop = MESSAGES_STOPS.get(reply["stop_reason"], "stop")


def messages_streamed(heard, events):
    message, blocks, arguments = {"content": []}, {}, {}
    for event in events:
        if event["type"] == "message_start":
            message = dict(event["message"])
        elif event["type"] == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "message_delta":
            message |= event["delta"]
        elif event["type"] == "content_block_delta" and "text" in event["delta"]:
            blocks[event["index"]]["text"] += event["delta"]["text"]
        elif event["type"] == "content_block_delta" and event["delta"].get("partial_json"):
            arguments[event["index"]] = arguments.get(event["index"], "") + event["delta"]["partial_json"]
    for index, text in arguments.items():
        blocks[index]["input"] = text
    messages_whole(heard, message | {"content": [*message["content"], *blocks.values()]})


def responses_items(heard, items):
    for item in items:
        if item["type"] == "message":
            heard.text += "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
        elif item["type"] == "function_call":
            heard.calls.append([item["name"], item["arguments"]])
        elif item["type"] == "custom_tool_call":
            heard.calls.append([item["name"], {"input": item["input"]}])
        elif item["type"] == "tool_search_call" and item.get("execution") == "client":
            heard.calls.append(["tool_search", item["arguments"]])
        elif item["type"] in BUILT_IN_CALLS:
            heard.calls.append([item["type"].removesuffix("_call"), item[BUILT_IN_CALLS[item["type"]]]])


def responses_stop(response):
    if response.get("status") != "incomplete":
        return "stop"
    return "filtered" if (response.get("incomplete_details") or {}).get("reason") == "content_filter" else "length"


def responses_whole(heard, reply):
    responses_items(heard, reply["output"])
    heard.stop = responses_stop(reply)


def responses_streamed(heard, events):
    """Text as a client shows it, from the deltas, and calls as an agent takes them, from the finished items."""
    ends = [event["response"] for event in events if event["type"] in ("response.completed", "response.incomplete")]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    responses_items(heard, done or (ends[-1]["output"] if ends else []))
    kinds = ("response.output_text.delta", "response.refusal.delta")
    heard.text = "".join(event["delta"] for event in events if event["type"] in kinds) or heard.text
    heard.stop = responses_stop(ends[-1]) if ends else None


def gemini_whole(heard, reply):
    if (reply.get("promptFeedback") or {}).get("blockReason"):
        heard.stop = "filtered"
    for candidate in (reply.get("candidates") or ())[:1]:
        for part in (candidate.get("content") or {}).get("parts") or ():
            heard.text += "" if part.get("thought") else part.get("text") or ""
            call = part.get("functionCall") or {}
            if call.get("name"):
                heard.calls.append([call["name"], call.get("args") or {}])
            for piece in call.get("partialArgs") or ():
                add_partial(heard.calls[-1][1], piece)
        if reason := candidate.get("finishReason"):
            heard.stop = "length" if reason == "MAX_TOKENS" else "filtered" if GEMINI_BLOCKS.search(reason) else "stop"


def add_partial(holder, piece):
    steps = [int(step) if step.isdigit() else step for step in re.findall(r"[^$.\[\]]+", piece["jsonPath"])]
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        blank = "" if following is None else [] if isinstance(following, int) else {}
        if isinstance(holder, dict):
            holder.setdefault(step, blank)
        elif step == len(holder):
            holder.append(blank)
        if following is not None:
            holder = holder[step]
    if "stringValue" in piece:
        holder[steps[-1]] += piece["stringValue"]
    else:
        holder[steps[-1]] = piece.get("numberValue", piece.get("boolValue"))


def gemini_streamed(heard, events):
    for event in events:
        gemini_whole(heard, event)


WHOLE = {"chat": chat_whole, "messages": messages_whole, "responses": responses_whole, "gemini": gemini_whole}
STREAMED = {
    "chat": chat_streamed,
    "messages": messages_streamed,
    "responses": responses_streamed,
    "gemini": gemini_streamed,
}
