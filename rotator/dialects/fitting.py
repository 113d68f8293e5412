"""One request's fit to one target: what the target takes, and what had to be left out for it."""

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

MAX_DROPPED = 32  # fields that are named
PROMPT_MARGIN = 1.25  # on the estimate of a prompt's tokens


def _unknown_issuer(state: str) -> str | None:
    return None


@dataclass(slots=True)
class Fitting:
    """Writers and fitters read the target from this, and note on it each tuning field that they drop."""

    provider: str
    model: str
    rules: RequestRules = field(default_factory=RequestRules)
    facts: ModelFacts = UNKNOWN
    prompt_caching: bool = True
    issuer_of: Callable[[str], str | None] = _unknown_issuer  # of state that reached the client as relayed bytes
    stateless: bool = False  # the target has refused this request's opaque state, so none is sent
    users_drops: frozenset[str] = frozenset()  # the fields that the user has chosen to drop for this target
    prompt_tokens: int = 0  # an estimate
    dropped: list[str] = field(default_factory=list)

    def drop(self, name: str) -> None:
        if len(self.dropped) < MAX_DROPPED and name not in self.dropped:
            self.dropped.append(name)

    def required_fields(self, prompt: Prompt) -> Json:
        """The fields that go to the target as they came. Raises UnfitError for one that the target does not know."""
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
        """Whether opaque state may go to this target. That of an unknown issuer may, if the format is right."""
        if self.stateless or opaque_state.dialect != dialect:
            return False
        return opaque_state.issuer == self.provider if opaque_state.issuer else not self.is_foreign(opaque_state.data)

    def is_foreign(self, state: str) -> bool:
        """Whether another provider is known to have issued it."""
        return self.issuer_of(state) not in (None, self.provider)

    def owns_state(self, state: Any, dialect: str) -> bool:
        """The same for a field of a relayed request. A token there was made for this client from another dialect."""
        if not isinstance(state, str) or not state or state.startswith(opaque.PREFIX):
            return False
        return self.owns(OpaqueState(dialect, state), dialect)

    def settings(self, prompt: Prompt, names: Mapping[str, str]) -> Json:
        """The tuning fields that have a name in the target's dialect."""
        written = {}
        for neutral, setting in prompt.settings.items():
            if neutral in names:
                written[names[neutral]] = setting.value
            else:
                self.drop(setting.where)
        return written

    def thinking(self, prompt: Prompt) -> Thinking | None:
        """The client's wish to reason or not to, unless the model is known not to reason."""
        if prompt.thinking and self.facts.reasons is False:
            if prompt.thinking.effort != "none":
                self.drop(prompt.thinking.where)
            return None
        return prompt.thinking

    def effort(self, thinking: Thinking) -> str:
        level = effort.level(thinking, self.facts.efforts)
        if thinking.effort and not level:
            self.drop(thinking.where)
        return level

    def hosted_tools(self, prompt: Prompt, can_write: Callable[[HostedTool], bool]) -> list[HostedTool]:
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
        """Whether a tool that asks for OpenAI's strict mode can have it."""
        if not (possible := schemas.is_strict(schema)):
            self.drop("tools.strict")
        return possible

    def drop_detail(self, part: Media) -> None:
        if part.detail not in ("", "auto"):
            self.drop(f"{part.where}.detail")

    def cap_output(self, fields: Json, name: str) -> None:
        """Lowers a cap to the model's longest output and, if that could fill its context, to what the prompt leaves."""
        context, longest = self.facts.context, self.facts.output
        room = context - int(self.prompt_tokens * PROMPT_MARGIN)
        if room >= MIN_ROOM and not 0 < longest < context:
            longest = room
        if isinstance(asked := fields.get(name), int) and 0 < longest < asked:
            fields[name] = longest

    def remove(self, fields: Json, *names: str) -> None:
        for name in names:
            if fields.pop(name, None) is not None:
                self.drop(name)


class CallIds:
    """Gives a history's tool calls ids that the target takes, and gives each result its call's.

    A target that has a pattern for ids also wants them distinct, and some providers number calls afresh on each
    turn. A new id depends only on the history before it, so a provider's prompt cache keeps matching.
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
    """Nine letters and digits, which is Mistral's rule and suits every other."""
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=5).hexdigest()[:9]
