"""Queues the calls that wait for the store to reserve room in their declared limits."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass

from rotator.errors import shutting_down
from rotator.limits.windows import Debit
from rotator.replication.shared_state import SharedState
from rotator.store.base import Decision, Reservation
from rotator.store.changes import Bucket

MAX_IN_A_BATCH = 1024
MIN_REFUSAL_SECONDS = 0.05  # seconds before a window that the store found full is tried again


@dataclass(slots=True)
class _Call:
    """One caller's debits. Unless it is told that they are granted, they are refunded."""

    debits: list[Debit]
    reservations: list[Reservation]  # the debits as they were when it asked
    answer: asyncio.Future[bool]


class Reservations:
    """A call is first waiting, then sent, then answered. All that wait during one commit share the next."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._waiting: deque[_Call] = deque()
        self._sent: list[_Call] = []
        self.wanted = asyncio.Event()  # set while any is waiting

    async def ask(self, debits: list[Debit]) -> bool:
        call = _Call(debits, [self._reservation(debit) for debit in debits], asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        self.wanted.set()
        self._state.journal.hurry()
        try:
            return await call.answer
        except asyncio.CancelledError:
            if not call.answer.cancelled() and not call.answer.exception() and call.answer.result():
                self._give_back(call)  # granted just as its caller left
            self._state.refund(debits)
            raise

    def send(self) -> list[list[Reservation]]:
        """The reservations of the calls that go into the next batch."""
        while self._waiting and len(self._sent) < MAX_IN_A_BATCH:
            call = self._waiting.popleft()
            if not call.answer.done():
                self._sent.append(call)
        if self._waiting:
            self._state.journal.hurry()
        else:
            self.wanted.clear()
        return [call.reservations for call in self._sent]

    def answer(self, decisions: list[Decision]) -> None:
        """Give the sent calls the store's decisions, and take in how full it found their windows."""
        state, sent, self._sent = self._state, self._sent, []
        for call, decision in zip(sent, decisions, strict=True):
            if not call.answer.done():
                call.answer.set_result(decision.granted)
                if not decision.granted:
                    state.refund(call.debits)
            elif decision.granted:  # its caller has left
                self._give_back(call)
        if sent:
            self._note_levels(sent, decisions)

    def grant_sent(self) -> Counter[Bucket]:
        """The store did not answer, so the sent calls go ahead on this process's count. Returns what they spent."""
        sent, self._sent = self._sent, []
        return _grant(sent)

    def grant_waiting(self) -> None:
        """As `grant_sent`, for calls that the store has never seen."""
        waiting = list(self._waiting)
        self._waiting.clear()
        self.wanted.clear()
        for (window, expiry), amount in _grant(waiting).items():
            self._state.journal.spend(window, expiry, amount)

    def unconfirmed(self) -> Counter[Bucket]:
        """What this process's windows hold that the store has not been asked for yet."""
        return _amounts([call for call in self._waiting if not call.answer.done()])

    def close(self) -> None:
        for call in [*self._sent, *self._waiting]:
            if not call.answer.done():
                self._state.refund(call.debits)
                call.answer.set_exception(shutting_down())

    def _give_back(self, call: _Call) -> None:
        for reservation in call.reservations:
            self._state.journal.spend(reservation.window, reservation.expiry, -reservation.amount)
            self._state.windows.get(reservation.window).shared -= reservation.amount

    def _reservation(self, debit: Debit) -> Reservation:
        limit, known = debit.limit, 0
        window = self._state.windows.get(limit.window)
        if limit.zone and window.shared_until == debit.expiry:
            known = max(window.shared, 0)
        return Reservation(limit.window, limit.amount, debit.amount, debit.expiry, known)

    def _note_levels(self, calls: list[_Call], decisions: list[Decision]) -> None:
        state, now = self._state, self._state.now()
        unsent: Counter[str] = Counter()  # settled here while the batch was away
        for bucket, amount in state.journal.changes.spent.items():
            unsent[bucket.window] += amount
        last_levels = {
            debit.limit.window: (debit, level)
            for call, decision in zip(calls, decisions, strict=True)
            for debit, level in zip(call.debits, decision.levels, strict=True)
        }
        for name, (debit, level) in last_levels.items():
            window = state.windows.get(name)
            window.shared = level.total + unsent[name]
            window.shared_until = max(level.first_expiry, now + MIN_REFUSAL_SECONDS)
            if debit.limit.zone and level.first_expiry == debit.expiry:
                state.windows.raise_to(name, debit.expiry, window.shared)


def _grant(calls: list[_Call]) -> Counter[Bucket]:
    present = [call for call in calls if not call.answer.done()]
    for call in present:
        call.answer.set_result(True)
    return _amounts(present)


def _amounts(calls: list[_Call]) -> Counter[Bucket]:
    amounts: Counter[Bucket] = Counter()
    for call in calls:
        for reservation in call.reservations:
            amounts[Bucket(reservation.window, reservation.expiry)] += reservation.amount
    return amounts
