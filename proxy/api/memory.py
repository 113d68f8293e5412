"""Limits the memory that request bodies take, and shares it fairly between clients."""

from collections import Counter

from rotator import RateLimitError

MAX_BODIES_HELD = 16  # all bodies together may take this many times the limit on one body


class Memory:
    """Counts the bytes that each client's request bodies take.

    Once the overall limit is reached, only a client within an equal share of it may take more, and only until the total
    is twice the limit.
    """

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()  # bytes, by client
        self._total = 0

    def take(self, client: str, size: int, body_limit: float) -> None:
        """Reserves `size` bytes for the client, or raises RateLimitError. `body_limit` is the limit on one body."""
        most = MAX_BODIES_HELD * body_limit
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
