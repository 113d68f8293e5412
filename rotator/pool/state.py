"""Everything known about the keys that outlives a request and a reload."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterator

from rotator.clients.issued import IssuedClients
from rotator.clock import Clock
from rotator.limits.declared import Unit
from rotator.limits.windows import Debit, Windows
from rotator.pool.cooldowns import Cooldowns
from rotator.pool.faults import Faults
from rotator.pool.ratelimit import Pacing
from rotator.replication.journal import Fact, Journal
from rotator.replication.refunds import Refunds

MAX_PINS = 50_000
SWEEP_EVERY = 60  # seconds


class State:
    """This process's view. Changes go into the journal, and others' changes come in as facts."""

    def __init__(self, clock: Clock) -> None:
        self.clock, self.now = clock, clock.now
        self.journal = Journal()
        self.cooldowns = Cooldowns(self.journal)
        self.pacing = Pacing(self.journal)
        self.faults = Faults(self.journal)
        self.clients = IssuedClients(self.journal)
        self.windows = Windows()
        self.refunds = Refunds(self.journal, self.windows)
        self.in_flight: Counter[str] = Counter()  # only keys with a call under way
        self.pins: OrderedDict[str, str] = OrderedDict()  # a conversation or a reference, to its key

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY)
            self.sweep()

    def sweep(self) -> None:
        self.cooldowns.sweep(self.now())
        self.pacing.sweep(self.now())
        self.faults.sweep(self.now())
        self.clients.sweep(self.now())
        self.windows.sweep(self.now())

    def pin(self, reference: str, key: str) -> None:
        self.pins[reference] = key
        self.pins.move_to_end(reference)
        if len(self.pins) > MAX_PINS:
            self.pins.popitem(last=False)

    def move(self, conversation: str, key: str) -> None:
        """Other replicas are told but nothing is stored: a lost move costs one cache miss."""
        self.pin(conversation, key)
        self.journal.share({"name": f"move|{key}|{conversation}", "rank": 0, "expires": 0})

    def apply(self, fact: Fact) -> bool:
        """Take in a fact from the store. True if an operator may have freed a key."""
        sort, key, conversation = fact["name"].split("|", 2)
        match sort:
            case "move":
                self.pin(conversation, key)
            case "fault":
                self.faults.apply(fact)
            case "client":
                self.clients.apply(fact)
            case "refund":
                self.refunds.apply(fact)
            case "pace":
                self.pacing.apply(fact, self.now())
            case _ if self.cooldowns.apply(fact):
                if fact["reset_at"] >= fact["rank"] - 0.01:  # a reset, and not just a pause
                    self.pacing.reset(fact["group"])
                return True
        return False

    def facts(self) -> Iterator[Fact]:
        """All that this process would put back into a store that has lost its data."""
        yield from self.cooldowns.facts(self.now())
        yield from self.faults.facts()
        yield from self.clients.facts()

    def settle(
        self, debits: list[Debit], tokens: int | None, money: int | None = None, *, counted: bool = True
    ) -> None:
        """Replace what was reserved with what was used, here and in the store. None leaves the prompt's estimate."""
        for debit in debits:
            used = {Unit.REQUESTS: None if counted else 0, Unit.TOKENS: tokens, Unit.MONEY: money}[debit.limit.unit]
            reserved_output = debit.for_output
            if change := self.windows.correct(debit, debit.amount - reserved_output if used is None else used):
                self.journal.spend(debit.limit.window, debit.expiry, change)
                if debit.limit.zone:
                    self.journal.hurry()
                    if change < 0 and reserved_output:
                        self.refunds.announce(debit)

    def refund(self, debits: list[Debit]) -> None:
        """Take back debits that the store never recorded."""
        for debit in debits:
            self.windows.correct(debit, 0, recorded=False)
