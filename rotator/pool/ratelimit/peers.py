"""Exchanges the calls and fitted rules of paced accounts with other replicas.

The replica that gets a refusal fits the rule, and the others adopt its conclusion. If each fitted its own, their rules
would diverge, and each one's calls would distort the others' evidence. These messages are never stored.
"""

from dataclasses import fields
from math import inf
from typing import Any

from cachetools import FIFOCache

from rotator.pool.ratelimit.account import Account, LearnedLimit
from rotator.pool.ratelimit.accounts import Accounts, Conclusion
from rotator.pool.ratelimit.fitted import ProbeSchedule
from rotator.pool.ratelimit.history import HISTORY_SECONDS, MAX_CALLS, CallSample
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, Rule, WindowRule
from rotator.pool.ratelimit.turns import PEER_TIMEOUT_SECONDS, Turns
from rotator.replication.shared_state import SharedState
from rotator.store.changes import Entry

FORMAT = 2
_RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in (ConcurrencyRule, BucketRule, WindowRule)}
_NEVER = 1e12  # JSON has no infinity
_RESULT = ("refused", "wait", "until_reset", "unit", "by_size")  # the fields of a call that describe a refusal


class PacingPeers:
    """Sends and receives the pacing messages of one target."""

    def __init__(self, provider: str, model: str, state: SharedState, accounts: Accounts, turns: Turns) -> None:
        self._state, self._accounts, self._turns = state, accounts, turns
        self._common = {"format": FORMAT, "replica": state.process_id, "provider": provider, "model": model}
        self._calls: FIFOCache[str, CallSample] = FIFOCache(MAX_CALLS)  # other replicas' calls, by message name

    def tell_call(self, call: CallSample) -> None:
        """Announces a call of this process on a paced account, if another replica is known to use the target."""
        if not self._turns.peers or call.replica or call.group not in self._accounts.by_group:
            return
        call.shared = True
        told = {name: getattr(call, name) for name in ("group", "sent", "requests", "tokens", "in_turn", *_RESULT)}
        told |= {"heard": min(call.heard, _NEVER), "ended": min(call.ended, _NEVER)}
        name = f"pace|{call.group}|{self._state.process_id}.{id(call):x}.{call.sent}"
        self._state.announce(name, self._common | {"call": told}, _stage(call))

    def tell_conclusion(self, account: Account) -> None:
        self._tell_history(account)
        conclusion = self._accounts.conclusion(account)
        limits = [
            [unit, rule and _rule_fields(rule), [min(time, _NEVER) for time in schedule]]
            for unit, rule, schedule in conclusion.limits
        ]
        told = {"conclusion": conclusion._asdict() | {"limits": limits}}
        self._state.announce(f"pace|{account.name}|{self._state.process_id}", self._common | told, conclusion.at)

    def tell_suspension(self, until: float) -> None:
        name = f"pace|{self._common['provider']}/{self._common['model']}|{self._state.process_id}"
        self._state.announce(name, self._common | {"suspended_until": until}, until)

    def receive(self, entry: Entry) -> CallSample | None:
        """Applies a message, and returns its call if the message says anything new about one. Repeats are harmless.

        Raises KeyError, TypeError or ValueError if the message is malformed.
        """
        if entry.fields["format"] != FORMAT:
            return None
        replica, now = str(entry.fields["replica"]), self._state.now()
        self._state.quick_feed_until = now + PEER_TIMEOUT_SECONDS
        if "suspended_until" in entry.fields:
            self._accounts.suspend(float(entry.fields["suspended_until"]), now)
            return None
        if "call" in entry.fields:
            return self._receive_call(entry.name, _read_call(entry.fields["call"], replica), now)
        conclusion = _read_conclusion(entry.fields["conclusion"])
        self._note_peer(replica, conclusion.at, now)
        if account := self._accounts.adopt(conclusion, now):
            self._tell_history(account)
        return None

    def sweep(self, now: float) -> None:
        self._turns.forget_silent(now)
        for name in [name for name, call in self._calls.items() if call.sent < now - HISTORY_SECONDS]:
            del self._calls[name]

    def _receive_call(self, name: str, told: CallSample, now: float) -> CallSample | None:
        call = self._calls.get(name)
        if told.sent < now - HISTORY_SECONDS or (call and _stage(call) >= _stage(told)):
            return None
        self._note_peer(told.replica, told.sent if told.ended == inf else told.ended, now)
        if call is None:
            call = self._calls[name] = told
            self._accounts.on_sent(call, now)
        self._accounts.resize(call, told.requests, told.tokens)
        for field in ("heard", "ended", *_RESULT):
            setattr(call, field, getattr(told, field))
        account = self._accounts.by_group.get(call.group)
        if not call.requests:
            self._accounts.withdraw(call)
        elif account and call.refused:
            account.on_refused(call)
        elif account and call.ended < inf:
            account.on_ended(call)
        return call

    def _tell_history(self, account: Account, *, again: bool = False) -> None:
        for call in account.history.calls:
            if again or not call.shared:
                self.tell_call(call)

    def _note_peer(self, replica: str, happened: float, now: float) -> None:
        """Records that a replica was heard from. A new one is sent this process's calls and conclusions."""
        is_new = replica not in self._turns.peers
        self._turns.heard_of(replica, happened, now)
        if is_new:
            for account in dict.fromkeys(self._accounts.by_group.values()):
                self._tell_history(account, again=True)
                if account.concluded_at > -inf:
                    self.tell_conclusion(account)


def _stage(call: CallSample) -> int:
    """Returns how far a call has got: 0 sent, 1 answered, 2 ended. A message about an earlier stage is stale."""
    return 2 if call.ended < inf else 1 if call.heard < inf else 0


def _read_call(told: dict[str, Any], replica: str) -> CallSample:
    call = CallSample(str(told["group"]), float(told["sent"]), int(told["requests"]), int(told["tokens"]))
    call.replica, call.in_turn, call.wait = replica, bool(told["in_turn"]), float(told["wait"])
    call.heard, call.ended = (float(told[name]) if told[name] < _NEVER else inf for name in ("heard", "ended"))
    call.refused = bool(told["refused"])
    call.until_reset, call.by_size, call.unit = bool(told["until_reset"]), bool(told["by_size"]), _unit(told["unit"])
    return call


def _read_conclusion(told: dict[str, Any]) -> Conclusion:
    limits = [
        LearnedLimit(_unit(unit), rule and _rule(**rule), ProbeSchedule(*map(float, schedule)))
        for unit, rule, schedule in told["limits"]
    ]
    return Conclusion(float(told["at"]), list(told["presumed"]), list(told["proven"]), bool(told["apart"]), limits)


def _unit(name: Any) -> str | None:
    return name if name in ("requests", "tokens") else None


def _rule_fields(rule: Rule) -> dict[str, Any]:
    given = {field.name: getattr(rule, field.name) for field in fields(rule) if field.init}
    return {"shape": type(rule).__name__, **given}


def _rule(shape: str, **given: Any) -> Rule:
    return _RULES[shape](**given)
