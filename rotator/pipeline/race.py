"""Makes one call, and hedges it on other keys if it takes far longer than usual. The first output wins."""

import asyncio
import contextlib
import random
from typing import Any, Generic, TypeVar

from rotator.errors import RotatorError
from rotator.failures.attempt_log import AttemptLog, FailedCall
from rotator.failures.classify import ClassifiedError
from rotator.failures.hedge_policy import RunningCall, hedge_options
from rotator.failures.rules import Kind
from rotator.model.record import HEDGE
from rotator.pipeline.attempt import Attempt, Call, CallFailed, NotSent
from rotator.pipeline.services import Services
from rotator.pool.lease import UNSENT, Lease
from rotator.pool.upstream import Candidate
from rotator.routing.price_book import own_price

T = TypeVar("T")

MAX_CHECK_GAP = 1.0  # seconds before the hedge delay is recomputed, since it can shrink as other calls answer

_CALLER_GAVE_UP = ClassifiedError(Kind.TIMEOUT, 504, "The caller stopped waiting.", replied=False)
_BEATEN = ClassifiedError(Kind.TIMEOUT, 504, "A later call answered first.", replied=False)


class Race(Generic[T]):
    """One call and its hedges, which together are one step of the retry loop.

    The first call runs in the request's own task, and each hedge in a task of its own.
    """

    def __init__(self, services: Services, call: Call[T], log: AttemptLog[Candidate], first: Attempt[T]) -> None:
        self._services, self._call, self._log, self._first = services, call, log, first
        self._running: dict[Attempt[T], asyncio.Task[Any]] = {}  # oldest first
        self._hedges: list[asyncio.Task[None]] = []
        self._won: tuple[T, Attempt[T]] | None = None
        self._check_at = first.lease.started + MAX_CHECK_GAP

    async def run(self) -> tuple[T, Attempt[T]] | None:
        """Returns the winning answer and attempt, or None. Every failed call is added to the log."""
        if self._call.settings.hedge:
            self._services.poller.watch(self, self._check)
        try:
            failure = await self._run_first()
            if self._hedges:
                await self._wait_for_hedges()
        except BaseException:
            await self._give_up()
            raise
        finally:
            self._services.poller.forget(self)
        if failure:  # reported only after the hedges end, since `failed` may change what the call sends
            error = failure.error if isinstance(failure, CallFailed) else None
            has_rewrite = not self._won and self._call.failed(self._first.lease, error)
            if error:
                self._log.events.append(self._as_failed(self._first, error)._replace(has_rewrite=has_rewrite))
        return self._won

    async def _run_first(self) -> NotSent | CallFailed | None:
        first, task = self._first, asyncio.current_task()
        assert task
        self._running[first] = task
        try:
            self._win(await first.run(), first)
        except (NotSent, CallFailed) as failure:
            return failure
        except asyncio.CancelledError:
            if first.lease.has_hung:
                self._log.events.append(self._as_failed(first, _CALLER_GAVE_UP))
            if not first.is_beaten or task.uncancel():  # swallow only the cancellation that `_win` made
                raise
        finally:
            del self._running[first]
        return None

    async def _run_hedge(self, hedge: Attempt[T]) -> None:
        try:
            with contextlib.suppress(NotSent, RotatorError):  # the first call will hit the same error
                self._win(await hedge.run(), hedge)
        except CallFailed as failure:
            self._log.events.append(self._as_failed(hedge, failure.error))

    def _win(self, answer: T, winner: Attempt[T]) -> None:
        """Records the winner and cancels the other calls. One that started before the winner is logged as timed out."""
        self._won, lease, now = (answer, winner), winner.lease, self._services.clock.now()
        lease.candidate.upstream.first_output_times.record(self._call.kind, now - lease.started)
        if not self._hedges:
            return
        if winner is not self._first:
            self._first.lease.candidate.upstream.on_hedge_won(lease.candidate.demand.client, now)
        for loser, task in self._running.items():
            if loser is not winner and loser.lease.is_open:
                loser.is_beaten = True
                task.cancel()
                if loser.lease.started < lease.started:
                    self._log.events.append(self._as_failed(loser, _BEATEN))

    async def _wait_for_hedges(self) -> None:
        """Waits until every hedge has won or ended, so that the request's usage includes them all."""
        while pending := [task for task in self._hedges if not task.done()]:
            await asyncio.wait(pending)

    async def _give_up(self) -> None:
        self._services.poller.forget(self)
        if self._won:
            self._call.discard(*self._won)
        for task in self._hedges:
            task.cancel()
        await self._wait_for_hedges()

    def _check(self) -> None:
        """Starts a hedge if every call that is running is far past the usual time."""
        now = self._services.clock.now()
        if now < self._check_at or self._won or not self._running:
            return
        leases = [attempt.lease for attempt in self._running]
        due = max(
            one.started + one.candidate.upstream.first_output_times.hedge_delay(self._call.kind) for one in leases
        )
        self._check_at = min(due, now + MAX_CHECK_GAP)
        if due <= now and (lease := take_hedge(self._services, self._call, self._log, leases, len(self._hedges))):
            hedge = Attempt(self._services, self._call, lease, waited=0, purpose=HEDGE)
            task = self._running[hedge] = self._services.tasks.run_once("hedge", self._run_hedge(hedge))
            task.add_done_callback(lambda task: self._after_hedge(hedge))
            self._hedges.append(task)

    def _after_hedge(self, hedge: Attempt[T]) -> None:
        del self._running[hedge]
        if not hedge.record.began:  # its task may have been cancelled before it ran
            hedge.lease.finish(UNSENT)

    def _as_failed(self, attempt: Attempt[T], error: ClassifiedError) -> FailedCall[Candidate]:
        lease, key = attempt.lease, attempt.key.fingerprint
        return FailedCall(
            lease.candidate,
            key,
            error,
            lease.started,
            min(lease.finished, self._services.clock.now()),
            trust=lease.candidate.upstream.health.evidence.trust(key, lease.candidate.demand, error, lease.started),
            holds_key=lease.holds_key,
            was_probe=lease.is_probe,
            was_charged=key in lease.choice.charged,
            is_divisible=self._call.divisible,
            is_suspected=self._call.suspected,
            jitter=random.uniform(1, 1.25),
        )


def take_hedge(
    services: Services, call: Call[Any], log: AttemptLog[Candidate], slow: list[Lease], hedges: int
) -> Lease | None:
    """Returns a lease for a hedge of the `slow` calls, if the hedge budget allows one and a key is free now.

    `hedges` is the number already made. A call that may be free is never hedged on another target that is paid.
    """
    now, first = services.clock.now(), slow[0].candidate
    if not first.upstream.hedge_budget(first.demand.client).has_any(now) or not call.may_repeat(first):
        return None
    is_paying = _is_paid(services, first, by_estimate=False)
    views = [
        view
        for view in call.candidates
        if view.target == first.target
        or (call.may_repeat(view) and (is_paying or not _is_paid(services, view, by_estimate=True)))
    ]
    running = [RunningCall(lease.candidate, lease.key.fingerprint, lease.key.priority) for lease in slow]
    with contextlib.suppress(RotatorError):  # the client was revoked, or the pool has closed
        if (options := hedge_options(log, views, running, hedges, now)) and (lease := services.pool.take(options, now)):
            first.upstream.on_hedged(first.demand.client, now)
            return lease
    return None


def _is_paid(services: Services, view: Candidate, *, by_estimate: bool) -> bool:
    """Returns whether calls to the target cost money. With `by_estimate`, an estimated price counts too.

    A provider with a free tier is taken to be free, unless the user has set a price for the model.
    """
    prices = services.pool.state.prices
    price = (prices.tariff(*view.target, False) if by_estimate else prices.known(*view.target)).price
    is_priced = price is not None and (price.rates is None or any(price.rates[:2]))
    return is_priced and (not view.target.provider.profile.has_free_tier or own_price(*view.target) is not None)
