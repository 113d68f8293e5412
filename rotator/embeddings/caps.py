"""Learns a lane's limits from its calls. Each limit needs evidence, and each can be unlearned.

Limits are kept apart for each client, model and set of parameters, so one client's calls cannot lower another's.
"""

from dataclasses import dataclass
from math import inf

INITIAL_PROBE_INTERVAL = 16  # full calls before one is allowed past a learned cap
MAX_PROBE_INTERVAL = 256
PROOF_SECONDS = 600.0  # for which an answered call counts as proof that its size is accepted
FLOAT_FALLBACK_SECONDS = 3600.0  # for which calls ask for floats after base64 was refused


@dataclass(frozen=True, slots=True)
class _Suspicion:
    """A refused size, and a smaller one that was then answered."""

    refused: int
    answered: int
    since: float


class Cap:
    """The most inputs, or tokens, that one call may hold.

    A call that is refused whole and answered in parts may have been too large, or just unlucky. The cap falls when
    that happens to a later call too, with none as large answered in between. From then on, an occasional call is a
    probe, which may hold twice the cap. If the probe is answered, the cap rises and the next call probes again. If
    not, probes become rarer.
    """

    def __init__(self, configured: int) -> None:
        self.limit = self._configured = configured
        self.suspicion: _Suspicion | None = None
        self._probe_every = self._until_probe = INITIAL_PROBE_INTERVAL

    def allow(self, queued: int) -> int:
        """Returns the cap for the call that is being filled, which is higher if a probe is due."""
        if self.limit == self._configured or queued <= self.limit:
            return self.limit
        self._until_probe -= 1
        if self._until_probe:
            return self.limit
        self._probe_every = self._until_probe = min(2 * self._probe_every, MAX_PROBE_INTERVAL)
        return min(2 * self.limit, self._configured)

    def answered(self, size: int) -> None:
        if self.suspicion and size >= self.suspicion.refused:
            self.suspicion = None
        if size > self.limit:
            self.limit = min(size, self._configured)
            self._probe_every, self._until_probe = INITIAL_PROBE_INTERVAL, 1

    def suspect(self, refused: int, answered: int, sent_at: float, now: float) -> None:
        """Records that a call of size `refused` failed and one of size `answered` passed. Twice lowers the cap."""
        if self.suspicion is None:
            self.suspicion = _Suspicion(refused, answered, now)
        elif sent_at >= self.suspicion.since:  # concurrent calls may have met the same transient fault
            self.lower(max(answered, self.suspicion.answered))

    def lower(self, limit: int) -> None:
        self.limit, self.suspicion = min(self.limit, limit), None
        self._until_probe = self._probe_every


class TokenSearch:
    """Searches for a call size that passes, when 429s may mean that a call exceeds a key's whole token bucket.

    The search starts when a key returns a 429 again after its cooldown, unless a call as large was answered recently.
    Each further 429 shrinks the next call by more: to a half, then a quarter of that, and so on. The first answer
    ends the search, so if the real limit is on requests, the search costs one small call.
    """

    def __init__(self, cap: Cap) -> None:
        self._cap = cap
        self.limit: float = inf
        self._refused_at: dict[str, float] = {}  # by key, since the last answer
        self._refused, self._divisor = 0, 1
        self._proven, self._proven_until = 0, 0.0

    def refused(self, key: str, tokens: int, sent_at: float, now: float) -> None:
        after_a_cooldown = sent_at >= self._refused_at.get(key, inf)
        self._refused_at[key] = now
        floor = self._proven if now < self._proven_until else 1
        if after_a_cooldown and tokens > floor:
            self._refused, self._divisor = tokens, 2 * self._divisor
            passed_before = self._cap.suspicion.answered if self._cap.suspicion else inf
            self.limit = max(min(tokens // self._divisor, passed_before), floor)

    def answered(self, tokens: int, sent_at: float, now: float) -> None:
        if tokens <= self.limit < inf:
            self._cap.suspect(self._refused, int(self.limit), sent_at, now)
        self.limit, self._divisor = inf, 1
        self._refused_at.clear()
        if tokens >= self._proven or now >= self._proven_until:
            self._proven, self._proven_until = tokens, now + PROOF_SECONDS


class Width:
    """Tracks the width of a model's vectors.

    One reply of another width is taken for a fault, and two in a row for a new model.
    """

    def __init__(self) -> None:
        self.known: int | None = None
        self._last: int | None = None

    def accepts(self, width: int) -> bool:
        if self.known is None or width == self._last:
            self.known = width
        self._last = width
        return width == self.known


class Encoding:
    """Whether to ask for base64, which is a third of the size of numbers and far quicker to read."""

    def __init__(self) -> None:
        self.proven = False  # a call that asked for it has been answered
        self._floats_until = -inf

    def base64(self, now: float) -> bool:
        return now >= self._floats_until

    def refused(self, now: float) -> None:
        self.proven, self._floats_until = False, now + FLOAT_FALLBACK_SECONDS


class LearnedLimits:
    """Everything that a lane has learned. It outlives the lane, which is deleted whenever it is idle."""

    def __init__(self, inputs: int, tokens: int) -> None:
        self.inputs, self.tokens = Cap(inputs), Cap(tokens)
        self.search = TokenSearch(self.tokens)
        self.width, self.encoding = Width(), Encoding()
        self.latency = 0.05  # seconds; a moving average

    def exceeded_by(self, inputs: int, tokens: int) -> bool:
        return inputs > self.inputs.limit or tokens > self.tokens.limit

    def answered(self, inputs: int, tokens: int, sent_at: float, now: float) -> None:
        self.inputs.answered(inputs)
        if inputs > 1:  # a single text is sent even if it is over the cap, so it must not raise the cap
            self.tokens.answered(tokens)
        self.search.answered(tokens, sent_at, now)
        self.latency += (now - sent_at - self.latency) / 4
