"""Learns how long one target's calls take to give output, and so when a call is slow enough to be hedged."""

from collections import defaultdict, deque
from typing import NamedTuple

SAMPLES = 200  # timings kept for each kind of call
PERCENTILE = 0.9  # high enough to allow for a wide spread, and low enough not to be set by the stalls themselves
DELAY_FACTOR = 3  # the hedge delay is this many times that percentile
CAUTION = 10  # few samples lengthen the delay: with this many, it is doubled
# All in seconds.
MIN_DELAY = 1.0
# Used until there are timings. The second is for a non-streamed reply, or a model that reasons first.
UNLEARNED_STREAM_DELAY, UNLEARNED_DELAY = 30.0, 120.0


class CallKind(NamedTuple):
    """A class of calls that should take about equally long to give output. There are few possible classes."""

    route: str
    is_streamed: bool
    prompt_scale: int
    output_scale: int  # of the output cap; 0 for a stream
    reasoning: int

    @classmethod
    def of(cls, route: str, prompt: int, *, is_streamed: bool = False, cap: int = 0, reasoning: int = 0) -> "CallKind":
        """Returns the kind of a call. Token counts are bucketed by powers of four, and prompts only from 1,024 up."""
        output_scale = 0 if is_streamed else (min(cap, 2**20).bit_length() + 1) // 2
        return cls(route, is_streamed, ((prompt >> 10).bit_length() + 1) // 2, output_scale, reasoning)


class FirstOutputTimes:
    """Keeps the latest times to first output, by kind of call. A call that lost a race is not recorded."""

    def __init__(self) -> None:
        self._samples: defaultdict[CallKind, deque[float]] = defaultdict(lambda: deque(maxlen=SAMPLES))

    def record(self, kind: CallKind, seconds: float) -> None:
        self._samples[kind].append(seconds)

    def hedge_delay(self, kind: CallKind) -> float:
        """Returns the seconds without output after which a call of this kind is far past the usual time."""
        unlearned = UNLEARNED_STREAM_DELAY if kind.is_streamed and not kind.reasoning else UNLEARNED_DELAY
        if not (samples := sorted(self._samples.get(kind, ()))):
            return unlearned
        learned = DELAY_FACTOR * samples[int(PERCENTILE * len(samples))]
        cautious = min(learned * (1 + CAUTION / len(samples)), unlearned)
        return max(learned, cautious, MIN_DELAY)
