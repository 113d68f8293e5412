"""Reads a Responses reply, whole or streamed, into neutral events."""

import orjson

from rotator.dialects.chat.read_reply import read_citation
from rotator.dialects.events import ReasoningDelta, Start, TextDelta
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Media
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import OpenCall, ReplyReader
from rotator.dialects.responses.read_request import TOOL_SEARCH
from rotator.dialects.tools import function_name
from rotator.dialects.usage import responses_tokens

# Calls of the tools that OpenAI defines and the client runs, and the field that holds their arguments.
_BUILT_IN_CALLS = {"local_shell_call": "action", "computer_call": "action", "apply_patch_call": "operation"}
# Items that record steps taken on the provider's servers. They are not part of the answer.
_STEPS = frozenset(
    {"web_search_call", "x_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"}
    | {"mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output", "additional_tools", "compaction"}
    | {"shell_call", "shell_call_output", "program", "program_output", "clock_call", "clock_call_output"}
    | {"video_metadata_call", "video_metadata_call_output", "video_read_call", "video_read_call_output"}
    | {"configuration_update", "current_time_reminder", "reasoning_deadline"}
)


class ResponsesReader(ReplyReader):
    """Reads a response by passing on its deltas, and then taking from each finished item what no delta gave.

    Servers differ in which events they send, so an item counts as finished at its own `done` event or, failing that, in
    the closing response. A reply that was not streamed is read like that closing response.
    """

    def __init__(self, fitting: Fitting) -> None:
        super().__init__(fitting)
        self._streamed: set[int] = set()  # this and the next two identify items by their output_index
        self._finished: set[int] = set()
        self._calls: dict[int, OpenCall] = {}

    def read_whole(self, reply: Json) -> None:
        self._begin(reply)
        for index, item in enumerate(dicts_in(reply.get("output"))):
            self._finish_item(index, item)
        self._tokens = responses_tokens(as_dict(reply.get("usage")))
        self._note_reason(as_text(as_dict(reply.get("incomplete_details")).get("reason") or reply.get("status")))

    def read_event(self, event: Json) -> None:
        if not self._started:
            self._begin(as_dict(event.get("response")))
        index, kind = as_count(event.get("output_index")), event.get("type")
        if delta := as_text(event.get("delta")):
            self._read_delta(index, kind, delta)
        elif kind == "response.reasoning_summary_part.added" and index in self._streamed:
            self._emit(ReasoningDelta("\n\n"))
        elif kind == "response.output_item.added" and as_dict(event.get("item")).get("type") == "function_call":
            self._call(index, event["item"])
        elif kind == "response.output_item.done":
            self._finish_item(index, as_dict(event.get("item")))
        elif kind in ("response.completed", "response.incomplete"):
            self.read_whole(as_dict(event.get("response")))
            self._note_reason(kind.removeprefix("response."))
            self.ended = True

    def _begin(self, response: Json) -> None:
        self._start(Start(as_text(response.get("id")), as_text(response.get("model"))))

    def _read_delta(self, index: int, kind: object, delta: str) -> None:
        match kind:
            case "response.output_text.delta":
                self._emit(TextDelta(delta))
            case "response.refusal.delta":
                self._emit(TextDelta(delta, refusal=True))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" | "response.reasoning.delta":
                self._emit(ReasoningDelta(delta))
            case "response.function_call_arguments.delta":
                self._call(index, {}).pieces.append(delta)
        self._streamed.add(index)

    def _call(self, index: int, item: Json) -> OpenCall:
        if index not in self._calls:
            self._calls[index] = self._open_call(OpenCall())
        call = self._calls[index]
        name, namespace = as_text(item.get("name")), as_text(item.get("namespace"))
        call.id = call.id or as_text(item.get("call_id"))
        call.name = call.name or (function_name(name, namespace) if namespace else name)
        return call

    def _finish_item(self, index: int, item: Json) -> None:
        if index in self._finished:
            return
        self._finished.add(index)
        match as_text(item.get("type")):
            case "message":
                self._finish_message(item, streamed=index in self._streamed)
            case "reasoning":
                self._finish_reasoning(item, streamed=index in self._streamed)
            case "function_call":
                self._finish_call(index, item, as_text(item.get("arguments")))
            case "custom_tool_call":
                self._finish_call(index, item, orjson.dumps({"input": item.get("input")}).decode())
            case kind if kind in _BUILT_IN_CALLS:
                arguments = orjson.dumps(item.get(_BUILT_IN_CALLS[kind])).decode()
                self._finish_call(index, item | {"name": kind.removesuffix("_call")}, arguments)
            case "tool_search_call" if item.get("execution") == "client":
                self._finish_call(index, item | {"name": TOOL_SEARCH}, orjson.dumps(item.get("arguments")).decode())
            case "image_generation_call" if image := as_text(item.get("result")):
                self._emit(Media("image", "", f"image/{item.get('output_format') or 'png'}", image))
            case kind if item.get("execution") == "client" or not (kind in _STEPS or kind.startswith("openrouter:")):
                self._note_unknown_block(kind)

    def _finish_message(self, item: Json, *, streamed: bool) -> None:
        for part in dicts_in(item.get("content")):
            if not streamed and (text := as_text(part.get("text") or part.get("refusal"))):
                self._emit(TextDelta(text, refusal=part.get("type") == "refusal"))
            self._citations += filter(None, map(read_citation, dicts_in(part.get("annotations"))))

    def _finish_reasoning(self, item: Json, *, streamed: bool) -> None:
        summary = "\n\n".join(as_text(part.get("text")) for part in dicts_in(item.get("summary")))
        thoughts = "".join(as_text(part.get("text")) for part in dicts_in(item.get("content")))
        if not streamed and (thoughts or summary):
            self._emit(ReasoningDelta(thoughts or summary))
        state = as_text(item.get("encrypted_content"))
        if state or thoughts:
            self._emit(OpaqueState("responses", state, self._issuer, as_text(item.get("id")), thoughts))

    def _finish_call(self, index: int, item: Json, arguments: str) -> None:
        call = self._call(index, item)
        if arguments and not call.pieces:
            call.pieces.append(arguments)
