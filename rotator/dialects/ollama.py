"""Converts chat and legacy completions to and from Ollama's own API.

Ollama's compatibility routes truncate a prompt that is longer than the model's `num_ctx`, and answer with a 200. Only
its own routes take `truncate: false`, which makes that an error.
"""

from typing import Any

import orjson

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in, present
from rotator.dialects.form import Json
from rotator.dialects.reading import UnfitError, objects, unknown_type
from rotator.dialects.writing import arguments_object, new_id
from rotator.model.request import CHAT, COMPLETIONS

ROUTES = {CHAT: "api/chat", COMPLETIONS: "api/generate"}
_OPTIONS = {"max_tokens": "num_predict"} | {
    name: name for name in ("temperature", "top_p", "top_k", "seed", "stop", "frequency_penalty", "presence_penalty")
}
_DEFAULT_OPTIONS = {"temperature": 1, "top_p": 1}  # OpenAI's defaults, as on Ollama's compatibility route


def write_request(route: str, request: Json) -> Json:
    """Returns the body for Ollama's own route. Raises BadRequestError for content that Ollama cannot take."""
    if request.get("n") not in (None, 1):
        raise UnfitError("n", "several answers at once")
    options = {option: request[name] for name, option in _OPTIONS.items() if request.get(name) is not None}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    # Without `shift: false`, an answer that fills the context pushes the start of the prompt out of it.
    body = {"model": request["model"], "stream": bool(request.get("stream")), "truncate": False, "shift": False}
    body["options"] = _DEFAULT_OPTIONS | options
    if request.get("keep_alive") is not None:
        body["keep_alive"] = request["keep_alive"]
    if route == COMPLETIONS:
        logprobs = present(logprobs=bool(request.get("logprobs")), top_logprobs=request.get("logprobs"))
        return body | logprobs | {"prompt": request["prompt"]} | present(suffix=request.get("suffix"))
    if effort := as_dict(request.get("reasoning")).get("effort") or request.get("reasoning_effort"):
        body["think"] = False if effort == "none" else effort
    return body | present(
        messages=_messages(request["messages"]),
        tools=request.get("tool_choice") != "none" and request.get("tools"),
        format=_format(as_dict(request.get("response_format"))),
        logprobs=request.get("logprobs"),
        top_logprobs=request.get("top_logprobs"),
    )


def _format(asked: Json) -> Json | str:
    if asked.get("type") not in ("json_object", "json_schema"):
        return ""
    return as_dict(as_dict(asked.get("json_schema")).get("schema")) or "json"


def _messages(messages: Any) -> list[Json]:
    names: dict[str, Any] = {}  # of the functions called so far, by the call's id
    written = []
    for message, where in objects(messages, "messages"):
        calls = [_call(call) for call in dicts_in(message.get("tool_calls"))]
        names |= {call["id"]: call["function"]["name"] for call in calls}
        answered = as_text(message.get("tool_call_id"))
        text, images = _content(message.get("content"), f"{where}.content")
        extras = present(images=images, thinking=message.get("reasoning"), tool_calls=calls)
        extras |= present(tool_call_id=answered, tool_name=answered and (names.get(answered) or message.get("name")))
        role = "system" if message.get("role") == "developer" else message.get("role")
        written.append({"role": role, "content": text, **extras})
    return written


def _call(call: Json) -> Json:
    function = as_dict(call.get("function"))
    arguments = as_dict(function.get("arguments")) or arguments_object(as_text(function.get("arguments")))
    return {"id": as_text(call.get("id")), "function": {"name": function.get("name"), "arguments": arguments}}


def _content(content: Any, where: str) -> tuple[str, list[str]]:
    """Returns a message's text, and its images in base64."""
    if isinstance(content, str):
        return content, []
    texts, images = [], []
    for part, place in objects(content, where):
        if part.get("type") == "text":
            texts.append(as_text(part.get("text")))
        elif part.get("type") == "image_url":
            url = as_text(part.get("image_url")) or as_text(as_dict(part.get("image_url")).get("url"))
            if not url.startswith("data:") or not (data := url.partition(";base64,")[2]):
                raise UnfitError(place, "an image given as a URL")
            images.append(data)
        else:
            raise unknown_type(part, place)
    return "\n\n".join(texts), images


class ReplyConverter:
    """Converts one Ollama reply to OpenAI's shape, either whole or one line of its stream at a time."""

    def __init__(self, route: str, request: Json, now: int) -> None:
        self._is_chat = route == CHAT
        self._wants_usage = bool(as_dict(request.get("stream_options")).get("include_usage"))
        self._head = {
            "id": new_id("chatcmpl-" if self._is_chat else "cmpl-"),
            "created": now,
            "model": request["model"],
        }
        self._call_count = 0

    def whole(self, reply: Json) -> Json:
        """Returns the completion. Anything but a finished reply, such as an error, is returned unchanged."""
        if not reply.get("done"):
            return reply
        return self._completion(reply, "message", "chat.completion") | {"usage": _usage(reply)}

    def events(self, line: Json) -> bytes:
        """Returns the server-sent events for one line of the stream."""
        if error := line.get("error"):
            return sse.encode({"error": as_dict(error) or {"message": error}})
        chunk = self._completion(line, "delta", "chat.completion.chunk")
        if not line.get("done"):
            return sse.encode(chunk)
        usage = sse.encode(chunk | {"choices": [], "usage": _usage(line)}) if self._wants_usage else b""
        return sse.encode(chunk) + usage + sse.DONE

    def _completion(self, reply: Json, field: str, kind: str) -> Json:
        choice: Json = {"index": 0} | present(logprobs=present(content=reply.get("logprobs")))
        if self._is_chat:
            choice[field] = self._message(as_dict(reply.get("message")))
        else:
            choice["text"], kind = as_text(reply.get("response")), "text_completion"
        reason = reply.get("done_reason") or None
        choice["finish_reason"] = "tool_calls" if reason == "stop" and self._call_count else reason
        return self._head | {"object": kind, "system_fingerprint": "fp_ollama", "choices": [choice]}

    def _message(self, said: Json) -> Json:
        calls = []
        for call in dicts_in(said.get("tool_calls")):
            function = as_dict(call.get("function"))
            made = {"name": function.get("name"), "arguments": orjson.dumps(function.get("arguments") or {}).decode()}
            call_id = call.get("id") or new_id("call_")
            calls.append({"index": self._call_count, "id": call_id, "type": "function", "function": made})
            self._call_count += 1
        message = {"role": "assistant", "content": as_text(said.get("content"))}
        return message | present(reasoning=said.get("thinking"), tool_calls=calls)


def _usage(reply: Json) -> Json:
    read, written = as_count(reply.get("prompt_eval_count")), as_count(reply.get("eval_count"))
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
