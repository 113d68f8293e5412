"""Learns a lane's limits from its calls. Each limit needs evidence, and each can be unlearned.

They are kept apart for each client, model and set of parameters, so nobody can teach them to another.
"""

from dataclasses import dataclass
from math import inf

INITIAL_PROBE = 16  # full calls before one is allowed past a learned cap
RAREST_PROBE = 256
PROOF_LIFE = 600.0  # seconds for which an answered call shows that its size can pass
FLOATS_FOR = 3600.0  # seconds after base64 was refused


@dataclass(frozen=True, slots=True)
class _Suspicion:
    """A refused size, and a smaller one that was then answered."""

    refused: int
    answered: int
    since: float


class Cap:
    """The most inputs, or tokens, that one call may hold.

    A call that is refused whole and answered in parts may have been too large, or unlucky. The cap falls
    when that happens to a later call too, with none as large answered in between. From then on, a call is
    now and then allowed twice the cap. If it is answered the cap rises and the next call probes again;
    if not, probes grow rarer.
    """

    def __init__(self, configured: int) -> None:
        self.most = self._configured = configured
        self.suspicion: _Suspicion | None = None
        self._probe_every = self._until_probe = INITIAL_PROBE

    def allow(self, queued: int) -> int:
        """The cap for the call that is being filled."""
        if self.most == self._configured or queued <= self.most:
            return self.most
        self._until_probe -= 1
        if self._until_probe:
            return self.most
        self._probe_every = self._until_probe = min(2 * self._probe_every, RAREST_PROBE)
        return min(2 * self.most, self._configured)

    def answered(self, size: int) -> None:
        if self.suspicion and size >= self.suspicion.refused:
            self.suspicion = None
        if size > self.most:
            self.most = min(size, self._configured)
            self._probe_every, self._until_probe = INITIAL_PROBE, 1

    def suspect(self, refused: int, answered: int, sent_at: float, now: float) -> None:
        if self.suspicion is None:
            self.suspicion = _Suspicion(refused, answered, now)
        elif sent_at >= self.suspicion.since:  # calls that were out together may have met one passing fault
            self.lower(max(answered, self.suspicion.answered))

    def lower(self, most: int) -> None:
        self.most, self.suspicion = min(self.most, most), None
        self._until_probe = self._probe_every


class TokenSearch:
    """Looks for a size that passes, when plain 429s may mean that a call is larger than a key's whole bucket.

    A key that refuses again after its cooldown starts the search, unless a call as large was lately answered.
    Each further refusal shrinks the next call by more: to a half, a quarter of that, and so on. The first
    answer ends the search, so under a limit on requests it costs one small call.
    """

    def __init__(self, cap: Cap) -> None:
        self._cap = cap
        self.most: float = inf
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
            self.most = max(min(tokens // self._divisor, passed_before), floor)

    def answered(self, tokens: int, sent_at: float, now: float) -> None:
        if tokens <= self.most < inf:
            self._cap.suspect(self._refused, int(self.most), sent_at, now)
        self.most, self._divisor = inf, 1
        self._refused_at.clear()
        if tokens >= self._proven or now >= self._proven_until:
            self._proven, self._proven_until = tokens, now + PROOF_LIFE


class Width:
    """The width of a model's vectors. One reply of another width is a fault, and two in a row are a new model."""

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
        self.proven, self._floats_until = False, now + FLOATS_FOR


class LearnedLimits:
    """All that a lane has learned. It outlasts the lane, which ends whenever it is idle."""

    def __init__(self, inputs: int, tokens: int) -> None:
        self.inputs, self.tokens = Cap(inputs), Cap(tokens)
        self.search = TokenSearch(self.tokens)
        self.width, self.encoding = Width(), Encoding()
        self.latency = 0.05  # seconds; a moving average

    def exceeded_by(self, inputs: int, tokens: int) -> bool:
        return inputs > self.inputs.most or tokens > self.tokens.most

    def answered(self, inputs: int, tokens: int, sent_at: float, now: float) -> None:
        self.inputs.answered(inputs)
        if inputs > 1:  # a lone text goes whatever its size
            self.tokens.answered(tokens)
        self.search.answered(tokens, sent_at, now)
        self.latency += (now - sent_at - self.latency) / 4
