"""Counts the processes on a store, so that each knows its share of a budget if the store becomes unreachable."""

from rotator.replication.replicated_map import Codec
from rotator.replication.shared_state import SharedState

LIFE, RENEW_AFTER = 360, 300  # seconds; a process that was killed counts until its entry expires


class Presence:
    """Announces this process and counts the others. Each has one replicated entry, which holds its expiry time."""

    def __init__(self, state: SharedState) -> None:
        self._id, self._now = state.process_id, state.now
        codec = Codec[float](lambda until: {"until": until}, lambda fields: float(fields["until"]))
        self._map = state.new_map("process", codec, lambda *change: None)

    def count(self) -> int:
        """Returns how many processes share the store, this one included."""
        now = self._now()
        return 1 + sum(until > now for process, until in self._map.values.items() if process != self._id)

    def renew(self) -> None:
        now = self._now()
        if self._map.values.get(self._id, 0) < now + LIFE - RENEW_AFTER:
            self._map.put(self._id, now + LIFE, now, now + LIFE)

    def leave(self) -> None:
        self._map.remove(self._id)
