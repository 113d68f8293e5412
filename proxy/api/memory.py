"""The memory that requests' bodies hold, and each client's share of it."""

from collections import Counter

from rotator import RateLimitError

BODIES_HELD = 16  # times the limit on one body, for all of them


class Memory:
    """When the total is spent, a client that holds less than an equal share may still go on, up to twice the total."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()  # bytes, by client
        self._total = 0

    def take(self, client: str, size: int, body_limit: float) -> None:
        most = BODIES_HELD * body_limit
        if self._total + size > most:
            share = most / len(self._held.keys() | {client})
            if self._held[client] + size > share or self._total + size > 2 * most:
                raise RateLimitError("Too many large requests are under way.", code="queue_full", retry_after=1)
        self._held[client] += size
        self._total += size

    def give_back(self, client: str, size: int) -> None:
        self._total -= size
        self._held[client] -= size
        if not self._held[client]:
            del self._held[client]
