"""Which of one target's quota groups are paced, and which of them as one account."""

from collections import deque
from collections.abc import Iterable

from rotator.pool.ratelimit.account import Account
from rotator.pool.ratelimit.history import MEMORY, CallSample
from rotator.pool.ratelimit.members import AccountMembers
from rotator.pool.ratelimit.sharing import Conclusion, Lesson
from rotator.pool.ratelimit.turns import Turns

MAX_PACED = 20_000
MAX_MEMBERS = 64
KINSHIP_LASTS = 3600  # seconds. It lapses on the clock's hour, so that all replicas look afresh together.


class Accounts:
    """Opens an account for a group that meets a limiter, joins and parts accounts, and closes them."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.by_group: dict[str, Account] = {}
        self.regrouped: set[str] = set()  # whose holds were those of an account that is no more
        self.untold: set[Account] = set()  # with a conclusion that other replicas have yet to hear
        self._lately_refused: deque[str] = deque(maxlen=8)
        self._apart: set[str] = set()  # found to be so, and not suspected again while they are paced

    def current(self, group: str, now: float) -> Account | None:
        """The group's account, once what has become plain by `now` is acted on."""
        if (account := self.by_group.get(group)) is None:
            return None
        if account.members.should_part(account.history, now):
            for part in self._part(account):
                self._catch_up(part, now)
            account = self.by_group[group]
        self._catch_up(account, now)
        has_lapsed = len(account.members.all) > 1 and now // KINSHIP_LASTS > account.since // KINSHIP_LASTS
        if has_lapsed or account.is_over():
            self.close(group)
            return None
        return account

    def open(self, group: str, calls: Iterable[CallSample], now: float) -> None:
        if len(self.by_group) < MAX_PACED:
            own = [call for call in calls if call.group == group]
            self.by_group[group] = Account(AccountMembers({group}, set()), own, now, self._turns)

    def conclusion(self, account: Account) -> Conclusion:
        members = account.members
        lessons = [Lesson(said, pace.rule, pace.terms) for said, pace in account.paces.items()]
        apart = account.name in self._apart
        return Conclusion(account.concluded_at, sorted(members.suspects), sorted(members.proven), apart, lessons)

    def adopt(self, conclusion: Conclusion, calls: Iterable[CallSample]) -> Account | None:
        """Another replica's, unless a later one is known."""
        members = AccountMembers(set(conclusion.suspects), set(conclusion.proven))
        known = {self.by_group[group] for group in members.all if group in self.by_group}
        if any(account.concluded_at >= conclusion.at for account in known) or len(self.by_group) >= MAX_PACED:
            return None
        account = next(iter(known), None)
        if account is None or account.members.all != members.all:
            for outdated in known:
                self.close(outdated.name)
            account = self._form(members, [call for call in calls if call.group in members.all], conclusion.at)
        elif account.members.proven != members.proven:
            account.members = members
        if conclusion.apart:
            self._apart |= members.all
        account.adopt(conclusion.lessons, conclusion.at)
        self.regrouped |= members.all
        return account

    def close(self, group: str) -> None:
        if account := self.by_group.get(group):
            for member in account.members.all:
                del self.by_group[member]
                self.regrouped.add(member)
                self._apart.discard(member)

    def look_for_kin(self, group: str) -> None:
        """The group has just been refused. If another account was too, pace them as one until it is known."""
        account = self.by_group.get(group)
        if account is None or group in self._apart:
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

    def sweep(self, now: float) -> None:
        for account in set(self.by_group.values()):
            account.history.forget_old(now)
            peers = self._turns.peers
            for call in [call for call in account.history.open if call.replica and call.replica not in peers]:
                call.ended = now  # its replica may have died
                account.ended(call)
            if account.last_refusal is None or account.last_refusal.heard < now - MEMORY:
                self.close(account.name)

    def _catch_up(self, account: Account, now: float) -> None:
        if account.catch_up(now):
            self.untold.add(account)

    def _part(self, account: Account) -> list[Account]:
        suspects, proven = account.members.suspects, account.members.proven
        self._apart |= account.members.apart - proven
        parts = [AccountMembers({group}, set()) for group in suspects] + (
            [AccountMembers(set(), proven)] if proven else []
        )
        return [
            self._form(members, [call for call in account.history.calls if call.group in members.all], account.since)
            for members in parts
        ]

    def _form(self, members: AccountMembers, calls: list[CallSample], since: float) -> Account:
        account = Account(members, calls, since, self._turns)
        self.regrouped |= members.all
        self.by_group.update(dict.fromkeys(members.all, account))
        return account


def _may_join(one: Account, other: Account) -> bool:
    if len(one.members.all) + len(other.members.all) > MAX_MEMBERS or not one.was_refused_with(other):
        return False
    # Keys that take nothing may be dead for reasons of their own, and each must get its own second chance.
    return any(not call.refused for call in one.history.calls + other.history.calls)
