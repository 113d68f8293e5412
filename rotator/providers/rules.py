"""Describes what a provider's routes accept. `rotator.dialects` adapts each request to these rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ALL_MEDIA = frozenset({"image", "audio", "video", "document"})


@dataclass(frozen=True)
class ChatRules:
    """How a provider's chat route differs from the others. The defaults suit an unknown server."""

    media: frozenset[str] = ALL_MEDIA
    document_part: Literal["file", "document_url"] = "file"
    fetches_documents: bool = False  # takes a document as a URL
    call_ids: str = ""  # a pattern that tool-call ids must match
    turn_fields: frozenset[str] | None = None  # the only fields that a message may have; if set, parts are filtered too
    reasoning_field: str = ""  # the field of an assistant message that holds its reasoning
    needs_reasoning: bool = False  # a message with tool calls must have `reasoning_field`, even if empty
    opaque_reasoning: bool = True  # may be sent reasoning_details, thinking_blocks and thinking among `content`
    developer_role: bool = True
    late_system: bool = False  # takes a system message in mid-conversation
    # The order of roles is enforced: only an assistant message may follow a tool result, no system message may follow
    # an assistant message, and a final assistant message must be marked as a prefix.
    fixed_order: bool = False
    renames_cap: bool = False  # its reasoning models take max_completion_tokens only
    json_schema: bool = True  # if False, it has only JSON mode
    named_tools: bool = True  # if False, it ignores a tool_choice that names a tool
    web_search: bool = False  # takes web_search_options with any model
    cache_markers: bool = False  # takes Anthropic's cache_control
    # The field that carries Gemini's thought signatures. Such a route also returns tool calls with no index or id.
    signatures: Literal["", "extra_content", "provider_specific_fields"] = ""


@dataclass(frozen=True)
class FieldEdits:
    """Changes to a request's fields. A name with dots reaches into objects and lists."""

    drop: frozenset[str] = frozenset()
    rename: Mapping[str, str] = field(default_factory=dict)
    set: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class RequestRules:
    """A provider's requirements for a request, beyond those of its dialect."""

    chat: ChatRules = ChatRules()
    edits: Mapping[str, FieldEdits] = field(default_factory=dict)  # by route
    hosted_tools: frozenset[str] = frozenset()  # any of web_search, web_fetch and code_execution
    own_fields: frozenset[str] = frozenset()  # provider-specific fields, which it accepts in all of its dialects
    stores_responses: bool = True
    reasons_on_responses: bool = False  # its models keep their reasoning across tool calls only on the Responses route
    signs_thinking: bool = False  # it signs thinking blocks, and rejects one that has no signature
    # It emulates Responses and Messages on top of chat, so it has no signatures and no custom, namespaced or search
    # tools.
    emulates_dialects: bool = False
