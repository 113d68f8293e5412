"""Defines `Call`, which is what gets sent upstream, and `Attempt`, which sends it once with one lease."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import reduce
from typing import Generic, TypeVar

from rotator.config.settings import Settings
from rotator.dialects.bills import bill_in, merged, usage_of_large_reply
from rotator.dialects.lenient import json_object
from rotator.dialects.reply_reader import Flaw
from rotator.failures.classify import ERROR_BYTES, ClassifiedError, Failure, classify
from rotator.failures.echo import Echo
from rotator.failures.reply import ErrorReply
from rotator.failures.rules import ClientError, Kind
from rotator.model.record import AttemptRecord, Record
from rotator.model.redaction import Secrets, redact
from rotator.model.request import Reply, Request
from rotator.model.usage import Size, Usage
from rotator.pipeline.meter import Meter
from rotator.pipeline.services import Services
from rotator.pipeline.stages import next_stage
from rotator.pool.hedging import CallKind
from rotator.pool.lease import UNSENT, Ending, Lease, Outcome
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target
from rotator.usage.totals import MAX_DOLLARS

T = TypeVar("T")

REASON_LENGTH = 300


class Call(ABC, Generic[T]):
    """What is sent upstream and how its answer is read. The retry loop decides with which key, and when."""

    route: str
    record: Record
    settings: Settings
    candidates: list[Candidate]  # its targets and its demand at each; a failure may replace the list
    kind: CallKind  # selects the timings that decide when to hedge; set by `encode` at the latest
    purpose = ""  # such as a continuation or a repeat; empty for the request's first call
    is_withdrawn = False  # its owner no longer wants it sent as it is
    divisible = False  # its owner can split it in two, which is better than resending it whole
    suspected = False  # it is part of a call that was found at fault, so its errors need no check on another key

    @abstractmethod
    def encode(self, lease: Lease) -> Request:
        """Returns the request for the lease's target. A batch that could still grow is closed here."""

    @abstractmethod
    def size(self, lease: Lease) -> Size:
        """Returns the size of the request that `encode` gave."""

    @abstractmethod
    async def first_output(self, attempt: "Attempt[T]", reply: Reply) -> T:
        """Reads the reply up to its first output, and returns the answer. Raises Failure if there is none."""

    @abstractmethod
    def sent(self) -> bytes:
        """Returns the caller's part of the request. An error that echoes this text is no evidence against a key."""

    def sending(self, attempt: AttemptRecord) -> None:
        """Records an attempt that is about to be sent."""
        self.record.attempts.append(attempt)

    def ended(self, attempt: AttemptRecord) -> None:
        """Notes what an attempt has used."""
        self.record.add_usage_of(attempt)

    @abstractmethod
    def failed(self, lease: Lease, error: ClassifiedError | None) -> bool:
        """Notes that an attempt failed or, with no error, was not made. Returns True if a rewrite may help."""

    async def rewrite(self) -> None:
        """Applies the rewrite that `failed` found."""

    async def add_targets(self, *, lacks_key: bool) -> bool:
        """Adds candidates, after a failure or because none has a free key. Returns whether any were added."""
        return False

    def may_repeat(self, candidate: Candidate) -> bool:
        """Returns whether the request to this target may be sent twice."""
        return True

    def discard(self, answer: T, attempt: "Attempt[T]") -> None:
        """Ends an attempt whose answer nobody will take."""
        attempt.close(is_whole=False)


class NotSent(Exception):
    """The call was not made: another process took the quota, a reload removed the key, or it was withdrawn."""


class CallFailed(Exception):
    """The call was made, and gave no output."""

    def __init__(self, error: ClassifiedError) -> None:
        self.error = error


class Attempt(Generic[T]):
    """One sending of a call. It owns the lease from the moment that it is granted.

    A failure ends the lease at once. An attempt that gives output holds it until `close`, which may be called twice.
    """

    meter: Meter  # set by `run`

    def __init__(self, services: Services, call: Call[T], lease: Lease, waited: float, purpose: str) -> None:
        self._services, self._call = services, call
        self.lease, self.target, self.key = lease, lease.target, lease.key
        self.record = AttemptRecord(call.route, self.target.provider.name, self.key.label, self.target.model, waited)
        self.record.purpose = purpose
        call.record.waited += waited
        self.is_beaten = False  # set before it is cancelled, if another call has given output first
        self.flaw: Flaw | None = None  # set only for a non-streamed reply
        self._was_taken = False

    async def run(self) -> T:
        """Encodes and sends the call, and returns the answer as soon as it has output.

        Raises NotSent or CallFailed. After any exception, the lease has ended.
        """
        call, services = self._call, self._services
        try:
            request = call.encode(self.lease)
            self.meter = Meter(call.size(self.lease), self.lease.max_output)
            transport = await services.transports.choose(self.target.provider, request.route)
            await next_stage()
            if self.lease.debits and not await services.store.reserve(self.lease.debits):
                raise NotSent
            services.pool.check_open_to(self.lease.candidate.demand.client)
            if self.lease.revoked:
                raise NotSent
        except BaseException:
            self.lease.finish(UNSENT)
            raise

        self.record.began = self._services.clock.now()
        self.lease.on_sending(self.record.began)
        call.sending(self.record)
        started = time.perf_counter()
        try:
            with self._services.deadlines.limit(call.settings.first_output_timeout):
                reply = await transport.send(request, self._address(), self.key)
                self._was_taken = True
                answer = await call.first_output(self, reply)
            self.lease.first_output(call.route, reply.headers)
            self.record.outcome, self.record.status = "ok", 200
            return answer
        except TimeoutError:
            message = f"No output within {call.settings.first_output_timeout:g} s (ROTATOR_FIRST_OUTPUT_TIMEOUT)."
            raise self._failed(Failure.of(Kind.TIMEOUT, message)) from None
        except Failure as failure:
            raise self._failed(failure) from None
        except BaseException as error:
            if not isinstance(error, asyncio.CancelledError):
                self.record.outcome = "error"
            self._finish(Ending.BEATEN if self.is_beaten else Ending.LEFT)
            raise
        finally:
            self.record.seconds = time.perf_counter() - started

    def fail(self, failure: Failure) -> ClassifiedError:
        """Classifies a failure, before the first output or after it, and ends the lease."""
        error = self._classify(failure)
        self._record_cause(failure, error)
        content = failure.reply or failure.body
        if bill := bill_in(json_object(content) if len(content) <= ERROR_BYTES else usage_of_large_reply(content)):
            self.meter.note_reply(merged(self.meter.reported, bill), 0)
        self.meter.note_failure(error, was_accepted=self._was_taken or failure.was_accepted)
        if error.kind is Kind.UNREACHABLE and self.target.provider.has_own_bases:
            error = replace(error, kind=Kind.DOWN)  # a key with its own base URL may be at fault
        self._finish(Ending.CUT if self.lease.has_output else Ending.FAILED, error)
        return error

    def close(self, *, is_whole: bool = True) -> None:
        if self.lease.is_open:
            self._finish(Ending.ANSWERED if is_whole else Ending.LEFT)

    def reject(self, reason: str, *, is_whole: bool = True) -> None:
        """Ends a call whose reply is discarded. The model is at fault, so it does not count against the key."""
        self.record.outcome, self.record.reason = Kind.EMPTY.value, reason
        self.close(is_whole=is_whole)

    def _address(self) -> Target:
        return Target(self.target.provider.as_reached_by(self.key), self.target.model) if self.key.base else self.target

    def _finish(self, ending: Ending, error: ClassifiedError | None = None) -> None:
        """Meters the call, and ends its lease."""
        record, (bill, is_estimate) = self.record, self.meter.bill()
        cost, is_price_estimate = self._services.pool.state.prices.cost(*self.target, self.meter.size, bill)
        usage = reduce(Usage.plus, (other.usage for other in bill.others), bill.usage) if bill.others else bill.usage
        record.usage, record.cost = usage, cost and min(cost, MAX_DOLLARS)
        record.estimated, record.client = is_estimate or is_price_estimate, self.lease.candidate.demand.client
        self.lease.finish(Outcome(ending, usage, record.cost, error, self._call.suspected))
        record.ended = self.lease.finished
        self._call.ended(record)
        self._services.observers.call_ended(record)
        if is_price_estimate:
            self._services.catalog.prefetch_prices(self.target.provider)

    def _failed(self, failure: Failure) -> CallFailed:
        error = self.fail(failure)
        self.record.status = failure.status if error.replied else 0
        return CallFailed(error)

    def _record_cause(self, failure: Failure, error: ClassifiedError) -> None:
        record, echo = self.record, Echo(self._call.sent)
        record.outcome, record.reason = error.kind.value, error.message[:REASON_LENGTH]
        if failure.kind not in (Kind.TIMEOUT, Kind.UNREACHABLE):  # we word these ourselves, so they quote nothing
            record.reason = echo.without_quotes(record.reason, harmless=self.target.model)
        if code := error.code or _other_code(failure, self.key.secrets):
            record.code = echo.without_quotes(code)

    def _classify(self, failure: Failure) -> ClassifiedError:
        now, zone = self._services.clock.now(), self.target.provider.profile.day_zone
        error = classify(failure, now, secrets=self.key.secrets, day_zone=zone, sent=self._call.sent)
        served = self.lease.candidate.upstream.served
        if error.kind is Kind.NO_MODEL and served and self._call.route not in served:
            # The model has answered on other routes, so it must stay available to other callers.
            return replace(error, kind=Kind.NO_ROUTE, client_error=ClientError.UNSUITED)
        return error


def _other_code(failure: Failure, secrets: Secrets) -> str | None:
    """Returns an error's `status` (Google) or `type` (Anthropic), which those providers use in place of a code."""
    fields = ErrorReply(failure.status, failure.body, failure.headers).fields
    codes = [code for name in ("status", "type") if isinstance(code := fields.get(name), str)]
    return redact(codes[0], secrets)[:100] if codes else None
