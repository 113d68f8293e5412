"""Gives the pool one target's learned limits: it says when a group may take a call, and learns from each result."""

from collections.abc import Hashable, Mapping
from functools import partial
from math import inf
from typing import Any, NamedTuple

from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import Demand, Room
from rotator.failures.rules import Kind
from rotator.pool.hold import Hold
from rotator.pool.ratelimit.account import Account
from rotator.pool.ratelimit.accounts import Accounts
from rotator.pool.ratelimit.backoff_limiter import BackoffLimiter
from rotator.pool.ratelimit.evidence import LimitStatus, Senders
from rotator.pool.ratelimit.fit import STOCK_WAIT
from rotator.pool.ratelimit.headers import HEADERS, HeaderLimiter
from rotator.pool.ratelimit.history import HISTORY_SECONDS, CallSample, Sender
from rotator.pool.ratelimit.limiter import MAX_HOLD_SECONDS, Limiter
from rotator.pool.ratelimit.peers import PacingPeers
from rotator.pool.ratelimit.reviewer import Reviewer
from rotator.pool.ratelimit.turns import Turns
from rotator.pool.state import State
from rotator.store.changes import Entry

OWN_FAULT_AFTER = 2  # after this many refusals of one request, more are blamed on it if the key answers others


class LimitCooldown(NamedTuple):
    """The cooldown that a refusal calls for."""

    seconds: float
    min_tokens: int = 0  # the cooldown does not apply to smaller calls


class RateLimits:
    """Holds the limiters of each of one target's quota groups.

    A group follows its rate-limit headers until they prove unreliable, and then its account's fitted rules.
    """

    def __init__(self, provider: str, model: str, state: State, reviewer: Reviewer) -> None:
        self._name, self._now, self._reviewer = f"{provider}/{model}", state.now, reviewer
        self._headers: dict[str, HeaderLimiter] = {}
        self._backoffs: dict[str, dict[Sender, BackoffLimiter]] = {}
        self._senders = Senders(lambda: state.has_several_clients)
        self._status, self._turns = LimitStatus(), Turns(state.process_id)
        self._accounts = Accounts(self._name, self._turns)
        self._peers = PacingPeers(provider, model, state, self._accounts, self._turns)

    # Queries

    def hold(self, group: str, demand: Demand, now: float) -> Hold | None:
        """Returns the hold that a learned limit puts on a call, if any.

        OVER_TOKEN_LIMIT means a smaller call could go sooner.
        """
        if group not in self._backoffs and group not in self._headers and group not in self._accounts.by_group:
            return None
        until, kind, detail = self._free_at(group, demand, demand.tokens, now)
        if until <= now:
            return None
        if demand.tokens > 1 and self._counts_tokens(group) and self._free_at(group, demand, 1, now)[0] < until:
            kind = Kind.OVER_TOKEN_LIMIT
        return Hold(
            until,
            kind,
            (self._name, group),
            detail,
            is_for_every_call=kind is not Kind.OVER_TOKEN_LIMIT and demand.requests == 1,
        )

    def causes_of(self, group: str) -> list[Hashable]:
        """Returns the `waits_on` values of the holds that a call on this group may end."""
        account = self._accounts.by_group.get(group)
        return self._causes(account) if account else [(self._name, group)]

    def stated_token_limit(self, group: str) -> float:
        """Returns the lowest token limit that the group's headers have stated."""
        stated = headers.by_header.values() if (headers := self._headers.get(group)) else ()
        return min((one.limit for one in stated if one.unit == "tokens" and one.limit), default=inf)

    def is_paced(self, group: str) -> bool:
        return group in self._accounts.by_group

    def is_noise(self, call: CallSample, error: ClassifiedError, now: float) -> bool:
        """Returns whether a short stated wait should hold only the request that got it, as the 429s seem random."""
        is_short = error.kind is Kind.RATE and 0 < (error.wait or 0) <= STOCK_WAIT
        record, was_within_rule = self._accounts.record, self.is_paced(call.group) and not call.is_test
        return is_short and (record.is_suspended(now) or (was_within_rule and record.has_strays(now)))

    def room(self, call: CallSample, now: float) -> Room:
        """Returns the most that a call could grow to."""
        account = self._accounts.by_group.get(call.group)
        limiters: list[Limiter | None] = [self._headers.get(call.group), self._backoff_of(call.group, call.sender)]
        room = Room()
        for limiter in filter(None, [*limiters, *(account.limiters.values() if account else ())]):
            room = room.within(limiter.room(call, now))
        return room

    def describe(self, group: str, now: float) -> dict[str, Any]:
        """Returns fields for a model's row in /admin/keys. `quota` is added to the declared limits."""
        headers = self._headers.get(group)
        fields: dict[str, Any] = {"quota": headers.describe(now) if headers else []}
        if account := self._accounts.by_group.get(group):
            if rules := [limiter.rule.describe() for limiter in account.limiters.values() if limiter.rule]:
                fields["pace"] = " and ".join(rules)
            if group in account.members.proven:
                fields["shared_account"] = min(account.members.proven)
        return fields

    # The life of a call

    def on_sent(self, group: str, demand: Demand, now: float, *, is_repeat: bool) -> CallSample:
        """Records a new call, and returns the sample that the methods below take."""
        call = CallSample(group, now, demand.requests, demand.tokens, (demand.client, demand.tier), is_repeat)
        self._accounts.on_sent(call, now)
        if headers := self._headers.get(group):
            headers.on_sent(call)
        self._after(call)
        return call

    def resize(self, call: CallSample, requests: int, tokens: int) -> None:
        if headers := self._headers.get(call.group):
            call.mark = headers.charge(requests - call.requests, tokens - call.tokens, call.sent)
        self._accounts.resize(call, requests, tokens)
        self._after(call)

    def on_departed(self, call: CallSample, now: float) -> None:
        """Records when the call was really sent. If it was delayed, the next must not follow it too closely."""
        call.late = now - call.sent
        if account := self._accounts.by_group.get(call.group):
            for limiter in account.limiters.values():
                limiter.on_departed(call)

    def on_answered(self, call: CallSample, headers: Mapping[str, str], now: float) -> float | None:
        """Learns from a call's first output.

        Returns the seconds of a cooldown if the headers say that nothing is left for longer than MAX_HOLD_SECONDS.
        """
        call.heard = now
        self._senders.on_answered(call)
        self._status.on_answered(call)
        if backoff := self._backoff_of(call.group, call.sender):
            backoff.on_result(call, headers)
        if account := self._accounts.by_group.get(call.group):
            self._schedule_review(account)
        if not any(map(headers.__contains__, HEADERS)):
            return None
        limiter = self._headers.get(call.group) or self._headers.setdefault(call.group, HeaderLimiter())
        limiter.on_result(call, headers)
        seconds = limiter.stated_free_at(1, 1) - now
        return seconds if seconds > MAX_HOLD_SECONDS else None

    def on_limited(self, call: CallSample, error: ClassifiedError, earlier: int, now: float) -> LimitCooldown | None:
        """Learns from a rate limit or quota error, and returns the cooldown that it calls for, if any.

        `earlier` is how many such errors the call's request had already received from this target.
        """
        group, was_paced = call.group, self.is_paced(call.group)
        is_believed = self._senders.is_believed(call.sender)
        is_answering = is_believed and any(other.answered for other in self._accounts.calls_of(group))
        is_noise = self.is_noise(call, error, now)
        call.refuse(now, 0.0 if is_noise else error.wait or 0.0, error.unit, until_reset=error.until_reset)
        backoff = self._backoffs.setdefault(group, {}).setdefault(call.sender, BackoffLimiter(is_answering))
        has_met_limits = was_paced or (backoff.refusals > 0 and self._accounts.record.is_suspended(now))
        is_own_fault = earlier >= OWN_FAULT_AFTER and is_answering and not has_met_limits
        is_evidence = is_believed and not is_own_fault and self._is_limit(call, is_503=False)
        if not is_own_fault:
            backoff.on_result(call, {})
        if error.room is not None:  # the provider may count more than we can see, such as the longest answer
            call.tokens = max(call.tokens, error.room + 1)
        # If the provider stated no firm wait, a fitted rule predicts the retry time better than a cooldown does.
        is_left_to_rule = is_evidence and error.kind is Kind.RATE and (error.wait is None or call.has_loose_wait)
        if not (was_paced and is_left_to_rule and error.room is None):
            call.by_size = backoff.hold_size(call.tokens, error, now)
        is_long = call.wait > MAX_HOLD_SECONDS and not call.until_reset
        self._take_refusal(call, now, is_evidence=is_evidence and error.kind is Kind.RATE and not is_long)

        if call.by_size:
            is_long = call.wait > MAX_HOLD_SECONDS and error.kind is not Kind.OVER_TOKEN_LIMIT
            return LimitCooldown(call.wait, call.tokens) if is_long else None
        account = self._accounts.by_group.get(group)
        if (is_left_to_rule and account and account.history.last_taken() > -inf) or (
            is_own_fault and error.wait is None
        ):
            return None
        return None if is_noise else LimitCooldown(backoff.cooldown_seconds(error.wait))

    def on_overloaded(self, call: CallSample, error: ClassifiedError, now: float) -> None:
        """Learns from a 503, which may come from a rate limiter."""
        call.refuse(now, error.wait or 0.0)
        is_believed = self._senders.is_believed(call.sender) and call.wait <= MAX_HOLD_SECONDS
        is_evidence = is_believed and self._is_limit(call, is_503=True)
        self._take_refusal(call, now, is_evidence=is_evidence)

    def on_ended(self, call: CallSample, tokens: int | None, now: float, *, is_evidence: bool) -> None:
        """Records the end of a call, and the tokens that it used. Unless it `is_evidence`, it leaves the history."""
        if call.ended < inf:
            return
        call.ended = now
        if not is_evidence:
            self._accounts.withdraw(call)
        if tokens and tokens > call.tokens:
            self._accounts.resize(call, call.requests, tokens)
        if account := self._accounts.by_group.get(call.group):
            account.on_ended(call)
            self._after(call)

    def cancel(self, call: CallSample) -> None:
        """Forgets a call that was never sent."""
        call.ended = call.sent
        self.resize(call, 0, 0)
        self._accounts.withdraw(call)

    # Messages, resets and upkeep.

    def receive(self, entry: Entry) -> None:
        """Applies another replica's message."""
        if (call := self._peers.receive(entry)) and (account := self._accounts.by_group.get(call.group)):
            self._accounts.changed[account] = None
            if call.ended < inf and not call.refused:
                for backoff in self._backoffs.get(call.group, {}).values():
                    backoff.on_result(call, {})
        self._follow_changes()

    def reset(self, group: str) -> None:
        self._headers.pop(group, None)
        self._backoffs.pop(group, None)
        self._accounts.reset(group)
        self._follow_changes()

    def sweep(self, now: float) -> None:
        self._peers.sweep(now)
        self._accounts.sweep(now)
        self._follow_changes()
        self._headers = {group: one for group, one in self._headers.items() if one.last_until() > now - HISTORY_SECONDS}
        for group, by_sender in list(self._backoffs.items()):
            self._backoffs[group] = {
                sender: one for sender, one in by_sender.items() if one.refused_at > now - HISTORY_SECONDS
            }
            if not self._backoffs[group]:
                del self._backoffs[group]

    def _free_at(self, group: str, demand: Demand, tokens: int, now: float) -> tuple[float, Kind, str]:
        """Returns when the call may go, with the kind and description of the longest hold."""
        waits = [(-inf, Kind.RATE, "")]
        if self._follows_headers(group):
            free_at = self._headers[group].free_at(demand.requests, tokens, now)
            waits.append((free_at, Kind.RATE, "The provider's headers said that nothing is left."))
        elif account := self._accounts.by_group.get(group):
            waits.append((*account.free_at(group, demand.requests, tokens, now), "Held to its learned limit."))
        if backoff := self._backoff_of(group, (demand.client, demand.tier)):
            waits.append(
                (backoff.free_at(demand.requests, tokens, now), Kind.OVER_TOKEN_LIMIT, "A token limit is nearly spent.")
            )
        return max(waits)

    def _counts_tokens(self, group: str) -> bool:
        """Returns whether the group's headers or fitted rules may hold a large call, and not a small one."""
        account = self._accounts.by_group.get(group)
        return group in self._headers or (account is not None and account.counts_tokens)

    def _follows_headers(self, group: str) -> bool:
        """Returns whether the group is limited by its headers rather than by fitted rules.

        A paced group is not, if its headers allowed a call that was refused, or other groups or replicas use its quota.
        """
        headers, account = self._headers.get(group), self._accounts.by_group.get(group)
        if headers is None or account is None:
            return headers is not None
        return len(account.members.all) == 1 and not self._turns.peers and not headers.is_contradicted

    def _is_limit(self, call: CallSample, *, is_503: bool) -> bool:
        return self._status.is_limit(call, is_503=is_503, is_pacing=bool(self._accounts.by_group))

    def _backoff_of(self, group: str, sender: Sender) -> BackoffLimiter | None:
        return self._backoffs[group].get(sender) if group in self._backoffs else None

    def _take_refusal(self, call: CallSample, now: float, *, is_evidence: bool) -> None:
        """Passes a refusal on to the limiters if it is evidence of a limit, and otherwise forgets the call."""
        if is_evidence:
            if self._follows_headers(call.group):
                self._headers[call.group].on_result(call, {})
            self._accounts.on_refused(call, now)
        else:
            self.resize(call, 0, call.tokens)
            self._accounts.withdraw(call)
        self._after(call)
        self._follow_changes()

    def _after(self, call: CallSample) -> None:
        """Announces a paced call's new state to other replicas, and schedules its account's next review."""
        if account := self._accounts.by_group.get(call.group):
            self._peers.tell_call(call)
            self._schedule_review(account)

    def _follow_changes(self) -> None:
        """Schedules a review of each account that has changed, and makes the pool re-check its keys."""
        changed, self._accounts.changed = self._accounts.changed, {}
        for account in changed:
            self._schedule_review(account)
        if changed:
            self._reviewer.wake([cause for account in changed for cause in self._causes(account)])

    def _schedule_review(self, account: Account) -> None:
        if self._accounts.is_open(account):
            at = max(self._accounts.review_at(account), self._now())
            self._reviewer.schedule(account, at, partial(self._review, account))

    async def _review(self, account: Account) -> None:
        if self._accounts.is_open(account):
            if await self._accounts.review(account, self._now()):
                self._peers.tell_conclusion(account)
            if self._accounts.record.has_failed(self._now()):
                until = self._accounts.record.next_suspension(self._now())
                self._accounts.suspend(until, self._now())
                self._peers.tell_suspension(until)
            self._accounts.changed[account] = None
            self._follow_changes()

    def _causes(self, account: Account) -> list[Hashable]:
        return [(self._name, member) for member in sorted(account.members.all)]
