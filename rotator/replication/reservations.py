"""Queues the calls that wait for the store to reserve room in their declared limits."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass

from rotator.errors import shutting_down
from rotator.limits.windows import RECHECK, Debit
from rotator.replication.shared_state import SharedState
from rotator.store.base import Decision, Reservation
from rotator.store.changes import Bucket

MAX_IN_A_BATCH = 1024
MIN_RETRY_SECONDS = 0.05  # the least wait before a window that the store found full is tried again


@dataclass(slots=True)
class _Call:
    """One call's debits, and the future that its caller awaits. The debits are refunded unless they are granted."""

    debits: list[Debit]
    reservations: list[Reservation]  # the debits as they were when the call was queued
    answer: asyncio.Future[bool]


class Reservations:
    """The queue of calls that need the store's decision.

    A call is first waiting, then sent, then answered. All the calls that arrive during one commit share the next.
    """

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._waiting: deque[_Call] = deque()
        self._sent: list[_Call] = []
        self.wanted = asyncio.Event()  # set while any call is waiting

    async def ask(self, debits: list[Debit]) -> bool:
        """Queues a call's debits for the next commit, and returns whether they were granted."""
        call = _Call(debits, [self._reservation(debit) for debit in debits], asyncio.get_running_loop().create_future())
        self._waiting.append(call)
        self.wanted.set()
        self._state.journal.hurry()
        try:
            return await call.answer
        except asyncio.CancelledError:
            self._state.refund(debits)
            raise

    def send(self) -> list[list[Reservation]]:
        """Marks the waiting calls that fit in the next batch as sent, and returns their reservations."""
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
        """Gives the sent calls the store's decisions, and updates the local windows from the reported levels."""
        sent, self._sent = self._sent, []
        for call, decision in zip(sent, decisions, strict=True):
            if call.answer.done():
                if decision.granted:  # but its caller was cancelled meanwhile
                    self._give_back(call)
            elif decision.granted:
                self._state.confirm(call.debits, by_store=True)
                call.answer.set_result(True)
            else:
                self._refuse(call)
        if sent:
            self._note_levels(sent, decisions)

    def answer_sent_alone(self) -> Counter[Bucket]:
        """Answers locally the calls of a batch that the store may or may not have applied. Returns what they spend."""
        sent, self._sent = self._sent, []
        granted = self._answer_alone(sent, by_store=True)
        for debit in (debit for call in sent for debit in call.debits if debit.limit.reserves):
            self._state.tell_reserved(debit.limit)
        return _amounts(granted)

    def answer_waiting_alone(self) -> None:
        """Answers locally the calls that were never sent, because the store is unreachable."""
        waiting = list(self._waiting)
        self._waiting.clear()
        self.wanted.clear()
        self._answer_alone(waiting, by_store=False)

    def unconfirmed(self) -> Counter[Bucket]:
        """Returns the spending of the waiting calls, which is in the local windows but has not been sent."""
        return _amounts([call for call in self._waiting if not call.answer.done()])

    def close(self) -> None:
        for call in [*self._sent, *self._waiting]:
            if not call.answer.done():
                self._state.refund(call.debits)
                call.answer.set_exception(shutting_down())

    def _answer_alone(self, calls: list[_Call], *, by_store: bool) -> list[_Call]:
        """Answers calls from this process's own counts, and returns those that it granted.

        A call under a budget is denied, so that it asks again and is checked against this process's share.
        """
        granted = []
        for call in (call for call in calls if not call.answer.done()):
            if any(debit.limit.is_budget and debit.amount for debit in call.debits):
                self._refuse(call)
            else:
                self._state.confirm(call.debits, by_store=by_store)
                call.answer.set_result(True)
                granted.append(call)
        return granted

    def _refuse(self, call: _Call) -> None:
        self._state.refund(call.debits)
        call.answer.set_result(False)

    def _give_back(self, call: _Call) -> None:
        """Undoes in the store what it granted to a call that was cancelled."""
        for debit, reservation in zip(call.debits, call.reservations, strict=True):
            if debit.limit.reserves:
                self._state.tell_reserved(debit.limit)
            else:
                self._state.journal.spend(reservation.window, reservation.expiry, -reservation.amount)

    def _reservation(self, debit: Debit) -> Reservation:
        limit, window = debit.limit, self._state.windows.get(debit.limit.window)
        known = max(window.shared, 0) if limit.zone and window.shared_until == debit.expiry else 0
        forfeit = debit.forfeit if limit.reserves else None
        return Reservation(limit.window, limit.amount, debit.amount, debit.expiry, known, forfeit)

    def _note_levels(self, calls: list[_Call], decisions: list[Decision]) -> None:
        state, now = self._state, self._state.now()
        unsent: Counter[str] = Counter()  # spending that was settled here while the batch was in flight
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
            window.shared_until = max(level.first_expiry, now + MIN_RETRY_SECONDS)
            window.elsewhere, window.elsewhere_until = level.elsewhere, now + RECHECK
            if debit.limit.zone and level.first_expiry == debit.limit.expiry(now):
                window.raise_to(level.first_expiry, window.shared)


def _amounts(calls: list[_Call]) -> Counter[Bucket]:
    """Returns what the calls spend in each bucket. Amounts that are only reserved are left out."""
    amounts: Counter[Bucket] = Counter()
    for call in calls:
        for reservation in call.reservations:
            if reservation.forfeit is None:
                amounts[Bucket(reservation.window, reservation.expiry)] += reservation.amount
    return amounts
