"""Holds what is needed to fit one request to one target: what the target accepts, and what was dropped for it."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rotator.dialects import effort, opaque, schemas
from rotator.dialects.edits import DESTINATION_FIELDS
from rotator.dialects.form import HostedTool, Json, Media, Prompt, Thinking
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.overflow import MIN_ROOM
from rotator.dialects.reading import UnfitError, undroppable
from rotator.providers.facts import UNKNOWN, ModelFacts
from rotator.providers.rules import RequestRules

MAX_DROPPED = 32  # the most dropped fields that are reported by name
PROMPT_MARGIN = 1.25  # a safety factor for the estimate of a prompt's tokens


def _unknown_issuer(state: str) -> str | None:
    return None


@dataclass(slots=True)
class Fitting:
    """Describes the target to request writers and fitters, and records each tuning field that they drop."""

    provider: str
    model: str
    rules: RequestRules = field(default_factory=RequestRules)
    facts: ModelFacts = UNKNOWN
    prompt_caching: bool = True
    issuer_of: Callable[[str], str | None] = _unknown_issuer  # who issued opaque state that was relayed as bytes
    stateless: bool = False  # the target has refused this request's opaque state, so none is sent
    users_drops: frozenset[str] = frozenset()  # the fields that the user has chosen to drop for this target
    prompt_tokens: int = 0  # an estimate
    dropped: list[str] = field(default_factory=list)

    def drop(self, name: str) -> None:
        """Records that a field was dropped. It does not change the request; `remove` does both."""
        if len(self.dropped) < MAX_DROPPED and name not in self.dropped:
            self.dropped.append(name)

    def required_fields(self, prompt: Prompt) -> Json:
        """Returns the fields with no neutral form that go to the target unchanged.

        Raises UnfitError for one that the target does not know, unless the user has chosen to drop it.
        """
        kept = {}
        for where, value in prompt.required.items():
            if where in self.users_drops or where in DESTINATION_FIELDS:
                self.drop(where)
            elif where in self.rules.own_fields:
                kept[where] = value
            else:
                raise undroppable(where, self.provider)
        return kept

    def owns(self, opaque_state: OpaqueState, dialect: str) -> bool:
        """Returns whether opaque state may be sent to this target.

        It must be in the dialect's format, and must not be known to come from another provider.
        """
        if self.stateless or opaque_state.dialect != dialect:
            return False
        return opaque_state.issuer == self.provider if opaque_state.issuer else not self.is_foreign(opaque_state.data)

    def is_foreign(self, state: str) -> bool:
        """Returns whether another provider is known to have issued the opaque state."""
        return self.issuer_of(state) not in (None, self.provider)

    def owns_state(self, state: Any, dialect: str) -> bool:
        """Returns whether the opaque state in a field of a relayed request may be sent to this target.

        One of our own tokens (see `opaque`) may not, since it was made when a reply was translated.
        """
        if not isinstance(state, str) or not state or state.startswith(opaque.PREFIX):
            return False
        return self.owns(OpaqueState(dialect, state), dialect)

    def settings(self, prompt: Prompt, names: Mapping[str, str]) -> Json:
        """Returns the tuning fields under the target's names for them, and drops those that have no name there."""
        written = {}
        for neutral, setting in prompt.settings.items():
            if neutral in names:
                written[names[neutral]] = setting.value
            else:
                self.drop(setting.where)
        return written

    def thinking(self, prompt: Prompt) -> Thinking | None:
        """Returns the client's reasoning setting, or None if it gave none or the model is known not to reason."""
        if prompt.thinking and self.facts.reasons is False:
            if prompt.thinking.effort != "none":
                self.drop(prompt.thinking.where)
            return None
        return prompt.thinking

    def effort(self, thinking: Thinking) -> str:
        """Returns the nearest effort level that the model takes, or "" to send none."""
        level = effort.level(thinking, self.facts.efforts)
        if thinking.effort and not level:
            self.drop(thinking.where)
        return level

    def hosted_tools(self, prompt: Prompt, can_write: Callable[[HostedTool], bool]) -> list[HostedTool]:
        """Returns the hosted tools that the target can run.

        Any other is dropped if it is optional, and otherwise raises UnfitError.
        """
        kept = []
        for tool in prompt.hosted_tools:
            if tool.kind in self.rules.hosted_tools and can_write(tool) and not tool.cached_only:
                kept.append(tool)
            elif tool.optional:
                self.drop(f"{tool.where}.{tool.kind}")
            else:
                raise UnfitError(tool.where, f"the hosted tool {tool.kind}")
        return kept

    def strict(self, schema: Json) -> bool:
        """Returns whether a tool's schema allows OpenAI's strict mode. If not, `strict` is recorded as dropped."""
        if not (possible := schemas.is_strict(schema)):
            self.drop("tools.strict")
        return possible

    def drop_detail(self, part: Media) -> None:
        """Records that an image's `detail` was dropped, unless it had the default value."""
        if part.detail not in ("", "auto"):
            self.drop(f"{part.where}.detail")

    def cap_output(self, fields: Json, name: str) -> None:
        """Lowers the output cap in `fields[name]` to the model's longest output.

        If that length is unknown or could fill the context, the limit is the room that the prompt leaves.
        """
        context, longest = self.facts.context, self.facts.output
        room = context - int(self.prompt_tokens * PROMPT_MARGIN)
        if room >= MIN_ROOM and not 0 < longest < context:
            longest = room
        if isinstance(asked := fields.get(name), int) and 0 < longest < asked:
            fields[name] = longest

    def remove(self, fields: Json, *names: str) -> None:
        """Removes fields from a request, and records each one that was set as dropped."""
        for name in names:
            if fields.pop(name, None) is not None:
                self.drop(name)


class CallIds:
    """Maps the ids of a history's tool calls and results to ids that the target accepts.

    A target that has a pattern for ids also needs them to be distinct, but some providers restart their numbering on
    each turn. A new id depends only on the history before it, so a provider's prompt cache keeps matching.
    """

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern) if pattern else None
        self._used: set[str] = set()
        self._unanswered: dict[str, deque[str]] = {}

    def of_call(self, given: str) -> str:
        fitted = plain = opaque.plain_id(given)
        if self._pattern:
            fitted = self._matching(plain)
            if fitted in self._used:
                fitted = _short_id(f"{plain}#{len(self._used)}")
            self._used.add(fitted)
            self._unanswered.setdefault(plain, deque()).append(fitted)
        return fitted

    def of_result(self, given: str) -> str:
        plain = opaque.plain_id(given)
        waiting = self._unanswered.get(plain)
        return waiting.popleft() if waiting else self._matching(plain)

    def _matching(self, call_id: str) -> str:
        return call_id if not self._pattern or self._pattern.fullmatch(call_id) else _short_id(call_id)


def _short_id(text: str) -> str:
    """Hashes text to nine letters and digits, which Mistral requires and every other provider accepts."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=5).hexdigest()[:9]
