"""Reads a Messages reply, whole or streamed, into neutral events."""

import orjson

from rotator.dialects.events import Citation, ReasoningDelta, Start, TextDelta
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import OpenCall, ReplyReader
from rotator.dialects.usage import messages_tokens

# Blocks that record steps taken on Anthropic's servers. They are not part of the answer.
_STEPS = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "compaction", "fallback")


class MessagesReader(ReplyReader):
    """Reads a reply's blocks in order. The steps of Anthropic's hosted tools are skipped, but citations are kept."""

    def __init__(self, fitting: Fitting) -> None:
        super().__init__(fitting)
        self._usage: Json = {}
        self._text_length = 0
        self._block: Json = {}
        self._block_start = 0  # the current block's offset in the whole answer's text
        self._call: OpenCall | None = None
        self._thoughts: list[str] = []
        self._signature = ""
        self._cited: list[Json] = []

    def read_whole(self, reply: Json) -> None:
        self._read_outcome(reply, reply)
        self._start(Start(as_text(reply.get("id")), as_text(reply.get("model")), self._tokens.input))
        for block in dicts_in(reply.get("content")):
            self._open(block)
        self._close()

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._read_delta(as_dict(event.get("delta")))
            case "content_block_start":
                self._open(as_dict(event.get("content_block")))
            case "content_block_stop":
                self._close()
            case "message_start":
                self.read_whole(as_dict(event.get("message")))
            case "message_delta":
                self._close()
                self._read_outcome(as_dict(event.get("delta")), event)
            case "message_stop":
                self.ended = True

    def _read_outcome(self, with_reason: Json, with_usage: Json) -> None:
        self._note_reason(as_text(with_reason.get("stop_reason")))
        self._usage |= {name: count for name, count in as_dict(with_usage.get("usage")).items() if count}
        self._tokens = messages_tokens(self._usage)

    def _open(self, block: Json) -> None:
        self._close()
        self._start(Start())
        self._block, self._block_start = block, self._text_length
        match block.get("type"):
            case "text" | "thinking":
                self._read_delta(block)
                self._cited = dicts_in(block.get("citations"))
            case "redacted_thinking":
                self._emit(OpaqueState("messages", as_text(block.get("data")), self._issuer, "redacted"))
            case "tool_use":
                self._call = self._open_call(OpenCall(as_text(block.get("id")), as_text(block.get("name"))))
            case kind if kind not in _STEPS and not as_text(kind).endswith("_tool_result"):
                self._note_unknown_block(kind)

    def _read_delta(self, delta: Json) -> None:
        if text := as_text(delta.get("text")):
            self._text_length += len(text)
            self._emit(TextDelta(text))
        elif thought := as_text(delta.get("thinking")):
            self._thoughts.append(thought)
            self._emit(ReasoningDelta(thought))
        elif self._call and (piece := as_text(delta.get("partial_json"))):
            self._call.pieces.append(piece)
        elif "citation" in delta:
            self._cited.append(as_dict(delta["citation"]))
        if "signature" in delta:
            self._signature += as_text(delta["signature"])

    def _close(self) -> None:
        if self._call and not self._call.pieces and self._block.get("input"):
            self._call.pieces.append(orjson.dumps(self._block["input"]).decode())
        if self._signature or self._thoughts:  # providers that do not sign thinking still need its text back
            self._emit(OpaqueState("messages", self._signature, self._issuer, text="".join(self._thoughts)))
        for cited in self._cited:
            if url := as_text(cited.get("url")):
                self._citations.append(Citation(url, as_text(cited.get("title")), self._block_start, self._text_length))
        self._block, self._call, self._thoughts, self._signature, self._cited = {}, None, [], "", []
