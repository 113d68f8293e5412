"""One request on any route but embeddings, from its targets to its reply or stream."""

import asyncio

import orjson

from rotator.dialects import requests, sse
from rotator.dialects.replies import DIALECTS, is_error, usage_in
from rotator.errors import BadRequestError
from rotator.failures.verdicts import Failure, Verdict
from rotator.limits.windows import Debit
from rotator.model.key import redact, scrub
from rotator.model.record import Usage
from rotator.model.request import COUNT_TOKENS, RESPONSES, Reply, Request
from rotator.pipeline.budgets import Budgets
from rotator.pipeline.retry import Retrier, Work
from rotator.pipeline.stream import Stream
from rotator.pool.leases import Lease, Pool, Want
from rotator.pool.rotation import UNMETERED, Need
from rotator.routing.snapshot import Target
from rotator.store.base import Store
from rotator.transports.direct import unusable
from rotator.transports.router import Transports, is_direct, serves


class Services:
    """The parts that every request uses."""

    def __init__(self, pool: Pool, store: Store, transports: Transports) -> None:
        self.pool, self.store, self.transports = pool, store, transports
        self.retrier, self.budgets = Retrier(pool, store), Budgets(pool, store)


class Exchange(Work[Reply | Stream]):
    def __init__(self, services: Services, call: Request) -> None:
        self._services, self._call = services, call
        self.route, self.record = call.route, call.record
        self._dialect = DIALECTS.get(call.route)
        self._estimate = requests.prompt_tokens(call)
        self._debits: list[Debit] = []

    async def run(self, targets: list[Target]) -> Reply | Stream:
        services, call = self._services, self._call
        targets = [target for target in targets if serves(target.provider, call.route)]
        if not targets:
            raise BadRequestError(f"'{self.record.model}' cannot serve /v1/{call.route}.", param="model")
        if call.route == COUNT_TOKENS and not is_direct(targets[0].provider, COUNT_TOKENS):
            return Reply({"Content-Type": "application/json"}, orjson.dumps({"input_tokens": self._estimate}))
        conversation = requests.conversation(call) if self._dialect else None
        wants = [self._want(target, conversation) for target in targets]
        if call.route == COUNT_TOKENS:
            wants = [want for want in wants if is_direct(want.target.provider, COUNT_TOKENS)]
        elif call.route == RESPONSES:
            wants = await self._for_issuer(wants)
        if call.size > 8 * requests.SLICE:
            for _ in requests.encode_ahead(call.body):
                await asyncio.sleep(0)

        if self.record.caller in services.pool.settings.clients:
            self._debits = await services.budgets.admit(self.record.caller, self._estimate)
        try:
            result, self._lease = await services.retrier.run(self, wants, services.pool.settings.max_wait)
        except BaseException:
            # A caller who leaves mid-call has still had the prompt read.
            left = self.record.attempts and self.record.attempts[-1].outcome == "cancelled"
            self.record.usage = Usage(self._estimate if left else 0)
            services.budgets.settle(self._debits, self.record, None)
            raise
        key = self._lease.key.fingerprint
        # A conversation that spills onto a paid key goes back to the free ones as soon as it can.
        if conversation and self._lease.want.need.prefer not in (None, key) and self._lease.provider.is_first(key):
            services.pool.state.move(f"{conversation}|{self._lease.provider.name}", key)
        if isinstance(result, Stream):
            result.on_end = self._finish
        else:
            self._finish(self.record.usage, None)
        return result

    async def send(self, lease: Lease) -> Reply | Stream:
        call, secret = self._call, lease.key.secret
        reply = await self._services.transports.send(call, lease.provider, lease.want.target.model, lease.key)
        issues = call.route == RESPONSES and is_direct(lease.provider, RESPONSES)
        if reply.source and self._dialect:
            stream = Stream(reply, self._dialect, secret, self._services.pool.settings.idle_timeout)
            if issues:
                stream.on_block = lambda block: self._note_events(block, lease)
            await stream.open()
            lease.succeed(call.route, reply.headers)
            return stream
        answer = requests.json_object(reply.body) if self._dialect or len(reply.body) < 2**20 else {}
        failed = not reply.body or (b'error"' in reply.body and is_error(answer))
        if failed or (self._dialect and not self._dialect.is_answer(answer)):
            raise unusable(reply.body, reply.headers)
        lease.succeed(call.route, reply.headers)
        if issues:
            self._note_issued(answer, lease)
        self.record.usage = usage_in(answer) or Usage(0, len(reply.body) // 4 if self._dialect else 0)
        kind = "application/json" if self._dialect else redact(reply.headers.get("Content-Type", ""), secret)
        return Reply({"Content-Type": kind or "application/json"}, scrub(reply.body, secret))

    def sent(self) -> bytes:
        return self._call.json() + b" ".join(part.content[:1000] for part in self._call.form or [])

    def _want(self, target: Target, conversation: str | None) -> Want:
        pool, provider, need = self._services.pool, target.provider, Need(tokens=self._estimate)
        if provider.profile.reserved_tokens is not None and self._dialect:
            need.tokens += requests.output_tokens(self._call.body) or provider.profile.reserved_tokens
        if conversation and len(provider.keys) > 1 and not provider.sequential:
            home = provider.homes[int(conversation, 16) % len(provider.homes)]
            need.prefer = pool.state.pins.get(f"{conversation}|{provider.name}", home)
        return Want(target, pool.lane(provider, target.model + UNMETERED * (self.route == COUNT_TOKENS)), need)

    async def _for_issuer(self, wants: list[Want]) -> list[Want]:
        """Narrow a follow-up to the key that issued what it refers to. If that is unknown, keys are asked in turn."""
        body = self._call.body
        stored = next((name for name in ("previous_response_id", "conversation", "background") if body.get(name)), None)
        if stored:
            wants = [want for want in wants if is_direct(want.target.provider, RESPONSES)]
            if not wants:
                message = (
                    f"'{self.record.model}' stores no responses, so '{stored}' cannot work. Send the whole history."
                )
                raise BadRequestError(message, param=stored)
        references = requests.references(body)
        if not references or not (issuer := await self._services.store.owner(references)):
            return wants
        issuing = [want for want in wants if issuer in want.target.provider.by_fingerprint]
        for want in issuing:
            want.need.only = issuer
        if not issuing and any(issuer in provider.by_fingerprint for provider in self._services.pool.routes.remote):
            message = f"The request refers to a response or reasoning from another provider than '{self.record.model}'."
            raise BadRequestError(message + " Send the history without it.", param=stored or "input")
        return issuing or wants

    def _note_events(self, block: bytes, lease: Lease) -> None:
        for event in sse.events(block):
            if b'"encrypted_content"' in event or b'"response"' in event:
                self._note_issued(sse.parse(event), lease)

    def _note_issued(self, event: dict[str, object], lease: Lease) -> None:
        state = self._services.pool.state
        for reference in requests.issued(event):
            if state.pins.get(reference) != lease.key.fingerprint:
                state.pin(reference, lease.key.fingerprint)
                state.journal.own(reference, lease.key.fingerprint)

    def _finish(self, usage: Usage, failure: Failure | None) -> Verdict | None:
        if self._dialect and not usage.input:
            usage = usage._replace(input=self._estimate)
        self.record.usage, verdict = usage, None
        if failure:
            verdict = self._services.retrier.judge(failure, self._lease, self)
            self._lease.fail(verdict, usage.total)
        self._lease.release(usage.total)
        self._services.budgets.settle(self._debits, self.record, self._lease.want.target)
        return verdict
