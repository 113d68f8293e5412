"""One try at an answer: one lease, and one upstream call."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Generic, TypeVar

from rotator.config.settings import Settings
from rotator.failures.classify import ClassifiedError, Failure, classify
from rotator.failures.echo import Echo
from rotator.failures.reply import ErrorReply
from rotator.failures.rules import ClientError, Kind
from rotator.model.record import AttemptRecord, Record
from rotator.model.redaction import redact
from rotator.model.request import EMBEDDINGS, Reply, Request
from rotator.model.usage import NOTHING_USED, Usage
from rotator.pipeline.services import Services
from rotator.pool.lease import UNSENT, Ending, Lease, Outcome
from rotator.pool.upstream import Candidate

T = TypeVar("T")

REASON_LENGTH = 300


class Call(ABC, Generic[T]):
    """What is sent upstream and how its answer is read. The retry loop decides with which key, and when."""

    route: str
    record: Record
    settings: Settings
    candidates: list[Candidate]  # its targets, and what it needs at each; it may replace them after a failure
    is_withdrawn = False  # its owner no longer wants it sent as it is
    divisible = False  # whoever made it can halve it, which beats sending it again whole
    suspected = False  # it is a part of a call that was found at fault, so a refusal needs no second opinion

    @abstractmethod
    def encode(self, lease: Lease) -> Request:
        """Returns the request for the lease's target. A call whose size was open fixes it here."""

    @abstractmethod
    async def first_output(self, attempt: "Attempt[T]", reply: Reply) -> T:
        """Reads until the reply proves to be an answer. Raises Failure if it is none."""

    @abstractmethod
    def sent(self) -> bytes:
        """Returns the caller's part of the request, which is never evidence against a key."""

    def sending(self, attempt: AttemptRecord) -> None:
        self.record.attempts.append(attempt)

    @abstractmethod
    def failed(self, error: ClassifiedError | None) -> bool:
        """Notes that an attempt failed or, with no error, was not made. Returns True if a rewrite may help."""

    async def rewrite(self) -> None:
        """Makes the change that `failed` found."""


class NotSent(Exception):
    """The lease came to nothing: another process took the quota, a reload took the key, or the call is withdrawn."""


class CallFailed(Exception):
    """The call was made, and gave no output."""

    def __init__(self, error: ClassifiedError) -> None:
        self.error = error


class Attempt(Generic[T]):
    """Owns a lease from the moment it is granted. One that wins holds it until `close`, which may be repeated."""

    def __init__(self, services: Services, call: Call[T], lease: Lease, waited: float) -> None:
        self._services, self._call = services, call
        self.lease, self.target, self.key = lease, lease.target, lease.key
        self.record = AttemptRecord(call.route, self.target.provider.name, self.key.label, self.target.model, waited)
        call.record.waited += waited

    async def run(self) -> T:
        """Encodes, sends, and reads to the first output. If that fails in any way, the lease has ended."""
        call, services = self._call, self._services
        try:
            request = call.encode(self.lease)
            transport = await services.transports.choose(self.target.provider, request.route)
            await asyncio.sleep(0)  # see "Stages" in docs/architecture.md
            if self.lease.debits and not await services.store.reserve(self.lease.debits):
                raise NotSent
            services.pool.check_open_to(self.lease.candidate.demand.client)
            if self.lease.revoked:
                raise NotSent
        except BaseException:
            self.lease.finish(UNSENT)
            raise

        self.record.began = self._services.clock.now()
        self.lease.depart(self.record.began)
        call.sending(self.record)
        started = time.perf_counter()
        try:
            with self._services.deadlines.limit(call.settings.first_output_timeout):
                reply = await transport.send(request, self.target, self.key)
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
            self.lease.finish(Outcome(Ending.LEFT))
            raise
        finally:
            self.record.seconds = time.perf_counter() - started
            if call.route == EMBEDDINGS:
                self._services.observers.embedding_call_ended(self.record)

    def fail(self, failure: Failure, used: Usage = NOTHING_USED) -> ClassifiedError:
        """Classifies a failure, before the first output or after it, and ends the lease."""
        error = self._classify(failure)
        ending = Ending.CUT if self.lease.has_output else Ending.FAILED
        self.lease.finish(Outcome(ending, used, error, self._call.suspected))
        self._record_cause(failure, error)
        return error

    def close(self, used: Usage, *, is_whole: bool = True) -> None:
        if self.lease.is_open:
            self.lease.finish(Outcome(Ending.ANSWERED if is_whole else Ending.LEFT, used))

    def _failed(self, failure: Failure) -> CallFailed:
        error = self.fail(failure)
        self.record.status = failure.status if error.replied else 0
        return CallFailed(error)

    def _record_cause(self, failure: Failure, error: ClassifiedError) -> None:
        record, echo = self.record, Echo(self._call.sent)
        record.outcome, record.reason = error.kind.value, error.message[:REASON_LENGTH]
        if failure.kind not in (Kind.TIMEOUT, Kind.UNREACHABLE):  # our account of these quotes no reply
            record.reason = echo.without_quotes(record.reason, harmless=self.target.model)
        if code := error.code or _other_code(failure, self.key.secret):
            record.code = echo.without_quotes(code)

    def _classify(self, failure: Failure) -> ClassifiedError:
        now, zone = self._services.clock.now(), self.target.provider.profile.day_zone
        error = classify(failure, now, secret=self.key.secret, day_zone=zone, sent=self._call.sent)
        served = self.lease.candidate.upstream.served
        if error.kind is Kind.NO_MODEL and served and self._call.route not in served:
            # The model exists, so other callers must keep it.
            return replace(error, kind=Kind.NO_ROUTE, client_error=ClientError.UNSUITED)
        return error


def _other_code(failure: Failure, secret: str) -> str | None:
    """Google calls its code a status, and Anthropic a type."""
    fields = ErrorReply(failure.status, failure.body, failure.headers).fields
    codes = [code for name in ("status", "type") if isinstance(code := fields.get(name), str)]
    return redact(codes[0], secret)[:100] if codes else None
