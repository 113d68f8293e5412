"""Limits that nobody declared, learned from headers and refusals. No I/O, and time is passed in.

The idea: keep an account's recent calls, and after a refusal ask which limiter would have refused
just those calls and taken the others. Then keep to that limiter, and now and then test it.

    pacer       what the pool calls, for one provider and model
    allowances  what rate-limit headers say is left
    strikes     the rest, or the hold on size (sizes), that one refusal brings
    evidence    whether refusals call for a pace at all
    history     the calls that everything else is learned from
    fit         which of the shapes (a bucket, a window, a cap at once) best explains the history's record
    pace        the controller: it keeps to that rule, and tests it
    accounts    keys that share a limiter (account, members) have one history
    sharing     and so have replicas, which take turns

docs/pacing.md tells the same for operators.
"""

from collections import OrderedDict
from math import inf

from rotator.pool.ratelimit import sharing
from rotator.pool.ratelimit.pacer import Pacer
from rotator.pool.ratelimit.turns import SILENCE
from rotator.replication.journal import Fact, Journal

__all__ = ["Pacer", "Pacing"]

MAX_PACERS = 2048  # model names come from callers


class Pacing:
    """Every target's pacer."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._replica = journal, sharing.new_replica()
        self._pacers: OrderedDict[tuple[str, str], Pacer] = OrderedDict()
        self._heard_at = -inf

    def of(self, provider: str, model: str) -> Pacer:
        if (provider, model) not in self._pacers:
            if len(self._pacers) >= MAX_PACERS:
                del self._pacers[min(self._pacers, key=lambda name: self._pacers[name].is_pacing())]
            publisher = sharing.Publisher(self._journal, self._replica, provider, model)
            self._pacers[provider, model] = Pacer(f"{provider}/{model}", publisher)
        return self._pacers[provider, model]

    def apply(self, fact: Fact, now: float) -> None:
        """Take in a fact from the store, any number of times."""
        if fact["version"] != sharing.VERSION or fact["replica"] == self._replica:
            return
        pacer, self._heard_at = self.of(fact["provider"], fact["model"]), now
        if "lessons" in fact:
            pacer.hear_conclusion(fact["replica"], sharing.read_conclusion(fact), now)
        else:
            pacer.hear_call(fact["name"], sharing.read_call(fact), now)

    def is_shared(self, now: float) -> bool:
        """Whether other replicas are pacing too, so that their news is wanted without delay."""
        return now < self._heard_at + SILENCE

    def reset(self, group: str) -> None:
        for pacer in self._pacers.values():
            pacer.reset(group)

    def sweep(self, now: float) -> None:
        for pacer in self._pacers.values():
            pacer.sweep(now)
