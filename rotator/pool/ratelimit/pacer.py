"""One target's pacing, as the pool sees it: when a group may take a call, and what became of each call."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from math import inf
from typing import Any

from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import Kind
from rotator.pool.demand import Demand, Room
from rotator.pool.ratelimit import sharing
from rotator.pool.ratelimit.account import Account
from rotator.pool.ratelimit.accounts import Accounts
from rotator.pool.ratelimit.evidence import dense_refusals
from rotator.pool.ratelimit.headers import HEADERS, Allowances
from rotator.pool.ratelimit.history import MAX_CALLS, MAX_FITTED_SECONDS, MAX_LAG_SECONDS, MEMORY, CallSample
from rotator.pool.ratelimit.strikes import Strikes
from rotator.pool.ratelimit.turns import Turns

log = logging.getLogger("rotator")

OWN_FAULT_AFTER = 2  # refusals of one request, after which more of them say little about a key that answers


class Pacer:
    """A group that is never refused has nothing here but its calls in `_recent`, and what its headers say."""

    def __init__(self, target: str, publisher: sharing.Publisher) -> None:
        self._target, self._publisher = target, publisher
        self._recent: deque[CallSample] = deque(maxlen=MAX_CALLS)  # of all groups: the history of one that is refused
        self._allowances: dict[str, Allowances] = {}
        self._strikes: dict[str, Strikes] = {}
        self._turns = Turns(publisher.replica)
        self._accounts = Accounts(self._turns)
        self.stirred = self._accounts.regrouped  # groups that may be free sooner than was said; the pool empties it
        self._remote: dict[str, CallSample] = {}  # by the names of their facts

    def sharing_with(self, group: str) -> Iterable[str]:
        """The groups that a call on this one may hold back, itself included."""
        account = self._accounts.by_group.get(group)
        return sorted(account.members.all) if account else (group,)

    def is_pacing(self) -> bool:
        return bool(self._accounts.by_group)

    def blocking(self, group: str, requests: int, tokens: int, now: float) -> tuple[float, Kind | None]:
        """Until when a call must wait, and why. TOO_BIG means that a smaller one could go sooner."""
        if group not in self._strikes and group not in self._allowances and group not in self._accounts.by_group:
            return now, None
        until, kind = self._blocking(group, requests, tokens, now)
        if until <= now:
            return now, None
        if tokens > 1 and self._blocking(group, requests, 1, now)[0] < until:
            return until, Kind.TOO_BIG
        return until, kind

    def admit(self, group: str, demand: Demand, now: float) -> CallSample:
        call = CallSample(group, now, demand.requests, demand.tokens, demand.client, demand.refusals > 0)
        self._recent.append(call)
        if account := self._accounts.by_group.get(group):
            account.admit(call, now)
            self._share(call)
        if allowances := self._allowances.get(group):
            call.mark = allowances.charge(call.requests, call.tokens, now)
        return call

    def describe(self, group: str, now: float) -> dict[str, Any]:
        """Fields for a model's row in /admin/keys. `quota` is added to the declared limits."""
        allowances = self._allowances.get(group)
        fields: dict[str, Any] = {"quota": allowances.describe(now) if allowances else []}
        if account := self._accounts.by_group.get(group):
            if rules := [pace.rule.describe() for pace in account.paces.values() if pace.rule]:
                fields["pace"] = " and ".join(rules)
            if group in account.members.proven:
                fields["shared_account"] = min(account.members.proven)
        return fields

    def room(self, call: CallSample, now: float) -> Room:
        left = {"requests": inf, "tokens": inf}
        if allowances := self._allowances.get(call.group):
            for allowance in allowances.by_header.values():
                left[allowance.unit] = min(left[allowance.unit], allowance.room(now))
        if account := self._accounts.by_group.get(call.group):
            for rule in (pace.rule for pace in account.paces.values() if pace.rule):
                left[rule.unit] = min(left[rule.unit], rule.room(now))
        tokens = call.tokens + max(left["tokens"], 0)
        if strikes := self._strikes.get(call.group):
            tokens = max(min(tokens, strikes.holds.room(now)), call.tokens)
        return Room(call.requests + max(left["requests"], 0), tokens)

    def resize(self, call: CallSample, requests: int, tokens: int) -> None:
        if allowances := self._allowances.get(call.group):
            call.mark = allowances.charge(requests - call.requests, tokens - call.tokens, call.sent)
        self._recount(call, requests, tokens)
        self._share(call)

    def departed(self, call: CallSample, now: float) -> None:
        """A busy loop or a slow store has held it up, and the next call must not come too close behind it."""
        call.late = now - call.sent
        if account := self._accounts.by_group.get(call.group):
            for pace in account.paces.values():
                pace.departed(call)

    def answered(self, call: CallSample, headers: Mapping[str, str], now: float) -> None:
        call.heard = now
        if strikes := self._strikes.get(call.group):
            strikes.answered(call)
        if any(map(headers.__contains__, HEADERS)):
            allowances = self._allowances.get(call.group) or self._allowances.setdefault(call.group, Allowances())
            allowances.read(headers, call, now)

    def refused(self, call: CallSample, demand: Demand, verdict: ClassifiedError, now: float) -> float | None:
        """Learn from a limit's refusal. Returns the seconds for which the group must rest, if it must."""
        group, account = call.group, self._accounts.by_group.get(call.group)
        own_calls = account.history.calls if account else [other for other in self._recent if other.group == group]
        answering = any(other.answered for other in own_calls)
        strikes = self._strikes.get(group) or self._strikes.setdefault(group, Strikes(answering))
        call.heard, call.ended, call.refused = now, now, True
        call.wait, call.until_reset, call.unit = verdict.wait or 0.0, verdict.until_reset, verdict.unit
        if call.mark and self._goes_by_headers(group, account):
            self._allowances[group].belied = True
        own_fault = demand.refusals >= OWN_FAULT_AFTER and answering and not (account and strikes.count)
        if not own_fault or account:
            strikes.strike(call)
        if verdict.room is not None:
            # The provider may count more than we can see, such as the most that the answer could take.
            demand.tokens = call.tokens = max(call.tokens, verdict.room + 1)
        # With no wait to obey, a pace knows better than a rest when to try again.
        pace_knows = verdict.kind is Kind.RATE and (verdict.wait is None or call.has_loose_wait)
        call.by_size = not (account and pace_knows and verdict.room is None) and strikes.hold_size(
            call.tokens, verdict, now
        )

        outlasts_any_rule = call.wait > MAX_FITTED_SECONDS and not call.until_reset
        if verdict.kind is not Kind.RATE or outlasts_any_rule or (own_fault and not account):
            self._withdraw(call)
        elif account:
            self._take_refusal(call)
        elif dense := dense_refusals(own_calls, call) or dense_refusals(self._recent, call):
            self._begin_pacing(dense[-1].sent, now)

        account = self._accounts.by_group.get(group)
        left_to_pace = pace_knows and account and account.history.last_taken() > -inf
        if call.by_size or left_to_pace or (verdict.wait is None and own_fault):
            return None
        return strikes.rest(verdict.wait)

    def ended(self, call: CallSample, tokens: int | None, now: float) -> None:
        if call.ended < inf:
            return
        call.ended = now
        if tokens and tokens > call.tokens:
            if call.group in self._accounts.by_group:
                self._recount(call, call.requests, tokens)
            call.tokens = tokens
        if account := self._accounts.by_group.get(call.group):
            account.ended(call)
            self._share(call)

    def cancel(self, call: CallSample) -> None:
        call.ended = call.sent
        self.resize(call, 0, 0)
        self._withdraw(call)

    def hear_call(self, name: str, news: CallSample, now: float) -> None:
        call = self._remote.get(name)
        if news.sent < now - MEMORY or (call and sharing.stage(call) >= sharing.stage(news)):
            return
        self._meet(news.replica, news.sent if news.ended == inf else news.ended, now)
        account = self._accounts.by_group.get(news.group)
        if call is None:
            call = self._remote[name] = news
            if len(self._remote) > MAX_CALLS:
                del self._remote[next(iter(self._remote))]
            self._recent.append(call)
            if account:
                account.admit(call, now)
        self._recount(call, news.requests, news.tokens)
        call.heard, call.ended, call.refused = news.heard, news.ended, news.refused
        call.wait, call.until_reset, call.unit, call.by_size = news.wait, news.until_reset, news.unit, news.by_size
        if not call.requests:
            self._withdraw(call)
        elif account and call.refused:
            account.refused(call)
        elif account and call.ended < inf:
            account.ended(call)
            if strikes := self._strikes.get(call.group):
                strikes.answered(call)
        self.stirred.update(self.sharing_with(call.group))

    def hear_conclusion(self, replica: str, conclusion: sharing.Conclusion, now: float) -> None:
        self._meet(replica, conclusion.at, now)
        if account := self._accounts.adopt(conclusion, self._recent):
            self._tell_history(account)
            self._begin_pacing(now, now)

    def reset(self, group: str) -> None:
        self._allowances.pop(group, None)
        self._strikes.pop(group, None)
        self._accounts.close(group)
        self._recent = deque((call for call in self._recent if call.group != group), maxlen=MAX_CALLS)

    def sweep(self, now: float) -> None:
        while self._recent and self._recent[0].sent < now - MEMORY:
            self._recent.popleft()
        self._turns.forget_silent(now)
        self._accounts.sweep(now)
        self._remote = {name: call for name, call in self._remote.items() if call.sent >= now - MEMORY}
        self._allowances = {group: seen for group, seen in self._allowances.items() if seen.last_until() > now - MEMORY}
        self._strikes = {
            group: strikes
            for group, strikes in self._strikes.items()
            if max(strikes.struck + MEMORY, strikes.holds.last_until()) > now
        }

    def _blocking(self, group: str, requests: int, tokens: int, now: float) -> tuple[float, Kind]:
        until, kind = -inf, Kind.RATE
        account = self._accounts.current(group, now)
        while self._accounts.untold:
            self._tell_conclusion(self._accounts.untold.pop())
        paced = account is not None and not self._goes_by_headers(group, account)
        if account and paced:
            until, kind = account.blocking(group, requests, tokens, now)
        allowances = self._allowances.get(group)
        if allowances and (told := allowances.free_at(requests, tokens, paced)) > until:
            until, kind = told, Kind.RATE
        if (strikes := self._strikes.get(group)) and (held := strikes.holds.free_at(tokens, now)) > until:
            until, kind = held, Kind.TOO_BIG
        return until, kind

    def _goes_by_headers(self, group: str, account: Account | None) -> bool:
        """They beat any fitted rule, unless they have misled, or other keys or replicas spend what they promise."""
        is_alone = account is None or (len(account.members.all) == 1 and not self._turns.peers)
        return is_alone and group in self._allowances and not self._allowances[group].belied

    def _begin_pacing(self, since: float, now: float) -> None:
        """A limiter has shown itself, so every group that was refused since then is paced."""
        lately = takewhile(lambda call: call.sent > since - MAX_LAG_SECONDS, reversed(self._recent))
        for group in sorted({call.group for call in lately if call.refused and not call.replica}):
            if group not in self._accounts.by_group:
                self._accounts.open(group, self._recent, now)
                self._accounts.look_for_kin(group)

    def _take_refusal(self, call: CallSample) -> None:
        account = self._accounts.by_group[call.group]
        known = len(account.members.proven)
        account.refused(call)
        if len(account.members.proven) > known == 0:
            log.warning(
                "Keys of %s share one account's limit, so they are paced as one and more of them add nothing. "
                "/admin/keys marks them with shared_account.",
                self._target,
            )
        self._accounts.look_for_kin(call.group)
        self._share(call)

    def _recount(self, call: CallSample, requests: int, tokens: int) -> None:
        if account := self._accounts.by_group.get(call.group):
            for pace in account.paces.values():
                pace.grow(requests - call.requests, tokens - call.tokens, call.sent)
        call.requests, call.tokens = requests, tokens

    def _withdraw(self, call: CallSample) -> None:
        """The call says nothing about the limiter."""
        call.requests = 0
        if call in self._recent:
            self._recent.remove(call)
        if account := self._accounts.by_group.get(call.group):
            account.history.remove(call)
            self._share(call)

    def _share(self, call: CallSample) -> None:
        """Calls are told only for a paced account, and once another replica is known to use the target."""
        if self._turns.peers and not call.replica and call.group in self._accounts.by_group:
            self._publisher.tell_call(call)

    def _tell_conclusion(self, account: Account) -> None:
        if not account.paces or self._accounts.by_group.get(account.name) is not account:
            return  # it has yet to learn, or is no more
        self._tell_history(account)
        self._publisher.tell_conclusion(account.name, self._accounts.conclusion(account))

    def _tell_history(self, account: Account, *, again: bool = False) -> None:
        for call in account.history.calls:
            if again or not call.shared:
                self._share(call)

    def _meet(self, replica: str, happened: float, now: float) -> None:
        is_new = replica not in self._turns.peers
        self._turns.heard_of(replica, happened, now)
        if is_new:
            for account in set(self._accounts.by_group.values()):
                self._tell_history(account, again=True)
                self._accounts.untold.add(account)
