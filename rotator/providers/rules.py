"""What a provider's routes accept. `rotator.dialects` fits each request to these rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ALL_MEDIA = frozenset({"image", "audio", "video", "document"})


@dataclass(frozen=True)
class ChatRules:
    """Where a provider's chat route departs from the others. The defaults suit a server that we know nothing of."""

    media: frozenset[str] = ALL_MEDIA
    document_part: Literal["file", "document_url"] = "file"
    fetches_documents: bool = False  # takes a document as a URL
    call_ids: str = ""  # a pattern that tool-call ids must match
    turn_fields: frozenset[str] | None = None  # the only fields that a message may have; its parts are as strict
    reasoning_field: str = ""  # where an assistant's message holds its reasoning
    needs_reasoning: bool = False  # that field must be there beside tool calls, if only empty
    opaque_reasoning: bool = True  # may be sent reasoning_details, thinking_blocks and thinking among `content`
    developer_role: bool = True
    late_system: bool = False  # takes a system message in mid-conversation
    # Only the assistant may follow a tool, no system message may follow the assistant, and a last turn of the
    # assistant's must be marked as a prefix.
    fixed_order: bool = False
    renames_cap: bool = False  # its reasoning models take max_completion_tokens only
    json_schema: bool = True  # or else it has only JSON mode
    named_tools: bool = True  # or else it ignores a tool_choice that names one
    web_search: bool = False  # takes web_search_options with any model
    cache_markers: bool = False  # takes Anthropic's cache_control
    # Where Gemini's thought signatures go. Such a route also sends calls with no index or id.
    signatures: Literal["", "extra_content", "provider_specific_fields"] = ""


@dataclass(frozen=True)
class FieldEdits:
    """Changes to a request's fields. A name with dots reaches into objects and lists."""

    drop: frozenset[str] = frozenset()
    rename: Mapping[str, str] = field(default_factory=dict)
    set: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class RequestRules:
    """All that a provider asks of a request, beyond what its dialect does."""

    chat: ChatRules = ChatRules()
    edits: Mapping[str, FieldEdits] = field(default_factory=dict)  # by route
    hosted_tools: frozenset[str] = frozenset()  # of web_search, web_fetch and code_execution
    own_fields: frozenset[str] = frozenset()  # its own additions, which it takes alike in each of its dialects
    stores_responses: bool = True
    reasons_on_responses: bool = False  # only there do its models keep their reasoning from one tool call to the next
    signs_thinking: bool = False  # and so refuses a thinking block that has no signature
    # Its Responses and Messages routes are layers over chat: no signatures, and no custom, namespaced or search tools.
    imitates: bool = False
