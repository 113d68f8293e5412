"""The neutral form of a request: what each dialect is read into, and written from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rotator.dialects.opaque import OpaqueState

Json = dict[str, Any]
Role = Literal["system", "user", "assistant"]
MediaKind = Literal["image", "audio", "video", "document"]
# A function takes JSON and a custom tool plain text. A search is the client's own search for more tools.
ToolKind = Literal["function", "custom", "search"]


@dataclass(slots=True)
class Text:
    """A piece of text.

    In this class and those below, `cache` is Anthropic's marker that the prompt up to this part is worth caching.
    """

    text: str
    cache: Json | None = None
    refusal: bool = False


@dataclass(slots=True)
class Media:
    """An image, audio, video or a document, given as base64 `data` or as a `url`."""

    kind: MediaKind
    where: str  # its path in the client's request, for error messages
    mime: str = ""
    data: str = ""
    url: str = ""
    name: str = ""
    detail: str = ""
    cache: Json | None = None


@dataclass(slots=True)
class Reasoning:
    """A model's reasoning: text that may be shown, opaque state that only its issuer can read, or both."""

    text: str = ""
    opaque_state: OpaqueState | None = None


@dataclass(slots=True)
class ToolUse:
    """A model's call of one of the client's tools."""

    id: str
    name: str
    arguments: str  # JSON, or a custom tool's text
    kind: ToolKind = "function"
    namespace: str = ""
    cache: Json | None = None


@dataclass(slots=True)
class ToolResult:
    """What a tool gave back."""

    call_id: str
    parts: list[Text | Media]
    is_error: bool = False
    cache: Json | None = None

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]


Part = Text | Media | Reasoning | ToolUse | ToolResult


@dataclass(slots=True)
class Turn:
    """One side's contribution to a conversation. Tool results belong to the user's turn."""

    role: Role
    parts: list[Part]


@dataclass(slots=True)
class Tool:
    """A tool that the client runs."""

    name: str
    description: str = ""
    schema: Json | None = None
    strict: bool = False
    kind: ToolKind = "function"
    namespace: str = ""
    grammar: str = ""  # that a custom tool's input must follow
    cache: Json | None = None


@dataclass(slots=True)
class HostedTool:
    """A tool that the provider runs, of a kind that several providers have."""

    kind: Literal["web_search", "web_fetch", "code_execution"]
    where: str
    optional: bool = False  # the client offers it on every turn, whatever the task, so it may be dropped
    cached_only: bool = False  # it may use only OpenAI's copy of the web, and no other provider has one
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    location: Json | None = None


@dataclass(slots=True)
class ToolChoice:
    """Whether the model may or must call a tool. With `names`, only those may be called."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] = field(default_factory=list)


@dataclass(slots=True)
class OutputFormat:
    """A requirement that the answer be JSON: any object, or one that fits `schema`."""

    schema: Json | None = None
    name: str = "output"
    description: str = ""
    strict: bool = True


@dataclass(slots=True)
class Thinking:
    """How much to reason. With neither an effort nor a budget, the model decides."""

    where: str
    effort: str = ""  # "none" turns reasoning off
    budget: int = 0  # tokens
    shown: bool = True  # the client wants to see the thoughts


@dataclass(slots=True)
class Setting:
    """The value of a tuning field, and its path in the client's request."""

    value: Any
    where: str


@dataclass(slots=True)
class Prompt:
    """A whole request in the neutral form, without the model's name."""

    turns: list[Turn] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    hosted_tools: list[HostedTool] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    output: OutputFormat | None = None
    thinking: Thinking | None = None
    settings: dict[str, Setting] = field(default_factory=dict)  # keyed by the chat API's field names
    stream: bool = False
    image_output: str = ""  # the field that asks for images in the answer
    cache: Json | None = None  # a cache marker for the whole prompt
    asks_for_caching: bool = False  # the client placed cache markers, or could have
    echoes_reasoning: bool = False  # the client will send the reply's reasoning back
    dropped: list[str] = field(default_factory=list)  # tuning fields that no other dialect has
    required: Json = field(default_factory=dict)  # fields with no neutral form that must not be dropped, by path

    def media(self) -> Iterator[Media]:
        for turn in self.turns:
            for part in turn.parts:
                if isinstance(part, Media):
                    yield part
                elif isinstance(part, ToolResult):
                    yield from part.media

    def add(self, role: Role, parts: list[Part]) -> None:
        """Appends parts to the conversation. Consecutive parts with the same role share one turn."""
        if not parts:
            return
        if self.turns and self.turns[-1].role == role:
            self.turns[-1].parts += parts
        else:
            self.turns.append(Turn(role, parts))
