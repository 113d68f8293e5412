"""Holds this process's copy of the state that it shares with others."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

from cachetools import FIFOCache

from rotator.clock import Clock
from rotator.limits.declared import Limit, Unit
from rotator.limits.windows import Debit, Windows
from rotator.replication.journal import Journal
from rotator.replication.replicated_map import Codec, OnChange, ReplicatedMap, T
from rotator.store.changes import Bucket, Entry, Reserved

MAX_PINS = 50_000


class SharedState:
    """This process's windows, replicated maps and pins.

    A change applies here first, and goes to the store through the journal. Other processes' changes arrive through
    `receive`.
    """

    def __init__(self, clock: Clock) -> None:
        self.clock, self.now = clock, clock.now
        self.process_id = f"{time.time_ns():016x}{secrets.token_hex(4)}"  # ids sort by age
        self.journal = Journal()
        self.windows = Windows()
        self.pins: FIFOCache[str, str] = FIFOCache(MAX_PINS)  # the key of each conversation or response reference
        self.quick_feed_until = -inf  # until this time the feed is polled quickly, since calls wait on its messages
        # Called with the windows that may have gained room for some reason other than the end of one of our calls.
        self.on_room_freed: Callable[[list[str]], None] = lambda windows: None
        self._maps: list[ReplicatedMap[Any]] = []
        self._handlers: dict[str, Callable[[Entry], None]] = {"move": self._receive_move}

    def new_map(self, sort: str, codec: Codec[T], on_change: OnChange[T]) -> ReplicatedMap[T]:
        """Returns a map whose entries are stored, and reach every process."""
        made = ReplicatedMap(sort, self.journal, codec, on_change)
        self._maps.append(made)
        self.subscribe(sort, made.merge)
        return made

    def subscribe(self, sort: str, handler: Callable[[Entry], None]) -> None:
        """Has `handler` called for each received entry whose name begins with `<sort>|`."""
        self._handlers[sort] = handler

    def announce(self, name: str, fields: dict[str, Any], version: float = 0) -> None:
        """Sends a message to the running processes, this one included. It is not stored."""
        self.journal.share(Entry(name, version, 0, fields))

    def receive(self, entries: Iterable[Entry]) -> None:
        """Applies entries from the store. One that cannot be read, perhaps from a later release, is skipped."""
        for entry in entries:
            if handler := self._handlers.get(entry.name.partition("|")[0]):
                with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                    handler(entry)

    def entries(self) -> Iterator[Entry]:
        """Yields the entries that this process would write back to a store that has lost its data."""
        for replicated in self._maps:
            yield from replicated.entries()

    def sweep(self) -> None:
        """Forgets what has expired."""
        self.windows.sweep(self.now())
        for replicated in self._maps:
            replicated.sweep(self.now())

    def move(self, conversation: str, key: str) -> None:
        """Pins a conversation to a key in every running process. It is not stored: losing it costs one cache miss."""
        self.pins[conversation] = key
        self.announce(f"move|{key}|{conversation}", {})

    def confirm(self, debits: list[Debit], *, by_store: bool) -> None:
        """Marks debits as granted. Unless the store itself granted them, they go into the journal to be sent to it."""
        for debit in debits:
            self.windows.confirm(debit)
            if not debit.limit.reserves and not by_store:
                self.journal.spend(debit.limit.window, debit.expiry, debit.amount)
            elif debit.limit.reserves and (not by_store or debit.limit.window in self.journal.changes.reserved):
                self.tell_reserved(debit.limit)

    def settle(
        self, debits: list[Debit], tokens: int | None, money: int | None = None, *, counted: bool = True
    ) -> None:
        """Replaces the debits with what the call used, here and in the store.

        If `tokens` or `money` is None, the estimate is charged. With `counted` false, the request itself is refunded.
        """
        now = self.now()
        for debit in debits:
            limit = debit.limit
            if limit.unit is Unit.REQUESTS:
                used = None if counted else 0
            else:
                used = tokens if limit.unit is Unit.TOKENS else money
            if used is None:
                used = debit.forfeit if limit.reserves else debit.amount
            if (change := self.windows.settle(debit, used, now)) and debit.recorded:
                self.journal.spend(limit.window, debit.expiry, change)
                if limit.zone:
                    self.journal.hurry()
            if limit.reserves and debit.recorded:
                self.tell_reserved(limit)

    def count(self, window: str, expiry: int, amount: int) -> None:
        """Adds to a window that is only a counter and enforces no limit. The store gets it with the next commit."""
        if amount:
            (counted := self.windows.get(window)).add(expiry, amount)
            counted.shared += amount
            self.journal.spend(window, expiry, amount)

    def tell_reserved(self, limit: Limit) -> None:
        """Queues for the store the total that this process has reserved against a limit."""
        window = self.windows.get(limit.window)
        self.journal.reserve(limit.window, Reserved(window.confirmed, window.forfeit, limit.expiry(self.now())))

    def renew_reservations(self) -> None:
        for limit in list(self.windows.reserving):
            self.tell_reserved(limit)

    def raise_spending(self, limit: Limit, amount: int, now: float) -> None:
        """Raises the spending in a limit's current period to at least `amount`, here and in the store."""
        self.windows.get(limit.window).raise_to(limit.expiry(now), amount)
        self.journal.changes.floors[Bucket(limit.window, limit.expiry(now))] = amount

    def refund(self, debits: list[Debit]) -> None:
        """Takes back the debits of a call that was never made."""
        self.settle(debits, 0, 0, counted=False)

    def _receive_move(self, entry: Entry) -> None:
        _, key, conversation = entry.name.split("|", 2)
        self.pins[conversation] = key
