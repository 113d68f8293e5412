"""Decides which of one target's quota groups are paced, and which of them are paced together as one account."""

import logging
from collections import deque
from itertools import takewhile
from math import inf
from typing import NamedTuple

from rotator.pool.ratelimit.account import Account, LearnedLimit
from rotator.pool.ratelimit.evidence import dense_refusals
from rotator.pool.ratelimit.history import HISTORY_SECONDS, MAX_CALLS, MAX_LAG_SECONDS, CallSample
from rotator.pool.ratelimit.members import AccountMembers
from rotator.pool.ratelimit.track_record import TrackRecord
from rotator.pool.ratelimit.turns import MAX_DELAY_SECONDS, Turns

log = logging.getLogger("rotator")

MAX_PACED = 20_000
MAX_MEMBERS = 64
# Groups that are paced together are separated again on the hour, so that all replicas re-test them at the same time.
SHARING_LASTS = 3600  # seconds


class Conclusion(NamedTuple):
    """The result of a review, as sent to other replicas: an account's groups and their learned limits."""

    at: float
    presumed: list[str]
    proven: list[str]
    apart: bool  # the account's only group is known not to share its limiter
    limits: list[LearnedLimit]


class Accounts:
    """Opens an account for each group that hits a rate limit, and merges, splits and closes accounts.

    A group that has never been refused has no account. Only its recent calls are kept, and they become the account's
    history if one is opened.
    """

    def __init__(self, target: str, turns: Turns) -> None:
        self._target, self._turns = target, turns
        self.by_group: dict[str, Account] = {}
        self.record = TrackRecord()
        self.changed: dict[Account, None] = {}  # an ordered set of the accounts changed since `RateLimits` last looked
        self._recent: deque[CallSample] = deque(maxlen=MAX_CALLS)  # of all groups
        self._lately_refused: deque[str] = deque(maxlen=8)
        self._apart: set[str] = set()  # groups known to have their own limiter; they are not merged again while paced

    def calls_of(self, group: str) -> list[CallSample]:
        account = self.by_group.get(group)
        return account.history.calls if account else [call for call in self._recent if call.group == group]

    def is_open(self, account: Account) -> bool:
        return self.by_group.get(account.name) is account

    def review_at(self, account: Account) -> float:
        return min(account.review_at, account.members.review_at(account.history), _lapses_at(account))

    def conclusion(self, account: Account) -> Conclusion:
        members, apart = account.members, account.name in self._apart
        limits = [LearnedLimit(unit, one.rule, one.schedule) for unit, one in account.limiters.items()]
        return Conclusion(account.concluded_at, sorted(members.presumed), sorted(members.proven), apart, limits)

    def on_sent(self, call: CallSample, now: float) -> None:
        self._recent.append(call)
        if account := self.by_group.get(call.group):
            account.on_sent(call, now)
        if account or not call.replica:
            self.record.on_sent(call, is_paced=account is not None)

    def on_refused(self, call: CallSample, now: float) -> None:
        """Records a refusal that this process received, and starts pacing if refusals have become frequent."""
        self.record.on_refused(now)
        if account := self.by_group.get(call.group):
            known = len(account.members.proven)
            account.on_refused(call)
            if len(account.members.proven) > known == 0:
                log.warning(
                    "Keys of %s share one account's limit, so they are paced as one and more of them add nothing. "
                    "/admin/keys marks them with shared_account.",
                    self._target,
                )
            self._look_for_sharing(call.group)
        elif not self.record.is_suspended(now):
            dense = dense_refusals(self.calls_of(call.group), call) or dense_refusals(self._recent, call)
            if dense:
                self._begin_pacing(dense[-1].sent, now)

    def resize(self, call: CallSample, requests: int, tokens: int) -> None:
        if account := self.by_group.get(call.group):
            for limiter in account.limiters.values():
                limiter.grow(requests - call.requests, tokens - call.tokens, call.sent)
        call.requests, call.tokens = requests, tokens

    def withdraw(self, call: CallSample) -> None:
        """Forgets a call that says nothing about the limiter."""
        call.requests = 0
        self.record.withdraw(call)
        if (age := next((age for age, other in enumerate(reversed(self._recent)) if other is call), None)) is not None:
            del self._recent[-1 - age]
        if account := self.by_group.get(call.group):
            account.history.remove(call)
            for limiter in account.limiters.values():
                limiter.withdraw(call)

    async def review(self, account: Account, now: float) -> bool:
        """Splits, refits or closes the account, as is due.

        Returns True if it has a new conclusion for other replicas.
        """
        if account.members.should_part(account.history, now):
            self._part(account)
            return False
        refusals = [limiter.refusal for limiter in account.limiters.values() if limiter.refusal]
        concluded = await account.review(now, is_proven=self.record.is_proven)
        if any(refusal.is_misfit for refusal in refusals):
            self.record.on_misfit(now)
        if self.is_open(account) and (now >= _lapses_at(account) or not account.limiters):
            self.close(account.name)
        return concluded and self.is_open(account)

    def adopt(self, conclusion: Conclusion, now: float) -> Account | None:
        """Applies another replica's conclusion and returns its account. Returns None if the conclusion is ignored."""
        if conclusion.at < self.record.suspended_at + MAX_DELAY_SECONDS:  # its sender had not heard of the suspension
            return None
        self.record.resume()
        members = AccountMembers(set(conclusion.presumed), set(conclusion.proven))
        known = {self.by_group[group] for group in members.all if group in self.by_group}
        if any(account.concluded_at >= conclusion.at for account in known) or len(self.by_group) >= MAX_PACED:
            return None
        account = next(iter(known), None)
        if account is None or account.members.all != members.all:
            for outdated in known:
                self.close(outdated.name)
            account = self._form(members, [call for call in self._recent if call.group in members.all], conclusion.at)
        elif account.members.proven != members.proven:
            account.members = members
        if conclusion.apart:
            self._apart |= members.all
        account.adopt(conclusion.limits, conclusion.at)
        self.changed[account] = None
        self._begin_pacing(now, now)
        return account

    def close(self, group: str) -> None:
        """Stops pacing the group, and every other group in its account."""
        if account := self.by_group.get(group):
            self.changed[account] = None
            for member in account.members.all:
                del self.by_group[member]
                self._apart.discard(member)

    def suspend(self, until: float, now: float) -> None:
        """Stops pacing every group until the given time."""
        if until > self.record.suspended_until and not self.record.is_suspended(now):
            self.record.suspend(until, now)
            for group in list(self.by_group):
                self.close(group)

    def reset(self, group: str) -> None:
        self.close(group)
        self._recent = deque((call for call in self._recent if call.group != group), maxlen=MAX_CALLS)

    def sweep(self, now: float) -> None:
        """Drops old calls, and closes the accounts that have had no recent refusal."""
        while self._recent and self._recent[0].sent < now - HISTORY_SECONDS:
            self._recent.popleft()
        for account in set(self.by_group.values()):
            account.history.forget_old(now)
            peers = self._turns.peers
            for call in [call for call in account.history.open if call.replica and call.replica not in peers]:
                call.ended = now  # its replica may have died
                account.on_ended(call)
            if account.last_refusal is None or account.last_refusal.heard < now - HISTORY_SECONDS:
                self.close(account.name)

    def _begin_pacing(self, since: float, now: float) -> None:
        """Opens an account for every group that had a call refused from shortly before `since` onwards."""
        lately = takewhile(lambda call: call.sent > since - MAX_LAG_SECONDS, reversed(self._recent))
        for group in sorted({call.group for call in lately if call.refused and not call.replica}):
            if group not in self.by_group and len(self.by_group) < MAX_PACED:
                self._form(AccountMembers({group}, set()), self.calls_of(group), now)
                self._look_for_sharing(group)

    def _look_for_sharing(self, group: str) -> None:
        """Merges a group's account with another that was refused at the same time, presuming a shared limiter."""
        account = self.by_group[group]
        if group in self._apart:
            return
        for name in self._lately_refused:
            other = self.by_group.get(name)
            if other and other is not account and name not in self._apart and _may_join(account, other):
                proven = max(account.members.proven, other.members.proven, key=len)
                members = AccountMembers((account.members.all | other.members.all) - proven, proven)
                self._form(members, account.history.calls + other.history.calls, min(account.since, other.since))
                return
        if group not in self._lately_refused:
            self._lately_refused.append(group)

    def _part(self, account: Account) -> None:
        """Splits an account: each presumed member gets its own, and the proven members stay together."""
        presumed, proven = account.members.presumed, account.members.proven
        self._apart |= account.members.apart - proven
        parts = [AccountMembers({group}, set()) for group in sorted(presumed)]
        for members in [*parts, AccountMembers(set(), proven)] if proven else parts:
            self._form(members, [call for call in account.history.calls if call.group in members.all], account.since)

    def _form(self, members: AccountMembers, calls: list[CallSample], since: float) -> Account:
        account = Account(members, calls, since, self._turns)
        self.by_group.update(dict.fromkeys(members.all, account))
        self.changed[account] = None
        return account


def _lapses_at(account: Account) -> float:
    return (account.since // SHARING_LASTS + 1) * SHARING_LASTS if len(account.members.all) > 1 else inf


def _may_join(one: Account, other: Account) -> bool:
    if len(one.members.all) + len(other.members.all) > MAX_MEMBERS or not one.was_refused_with(other):
        return False
    # Keys that have accepted no call may be broken for unrelated reasons, so each must be retried separately.
    return any(not call.refused for call in one.history.calls + other.history.calls)
