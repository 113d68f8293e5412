"""Holds everything known about the keys that outlives a request and a reload."""

from collections import Counter
from collections.abc import Callable

from rotator.clients.issued import IssuedClients
from rotator.clock import Clock
from rotator.config.settings import Settings
from rotator.failures.classify import ClassifiedError
from rotator.limits.declared import Limit
from rotator.model.key import Key
from rotator.pool.health.cooldowns import cooldown_rules
from rotator.pool.health.key_health import KeyHealth
from rotator.pool.parking import WakeIndex
from rotator.replication.shared_state import SharedState
from rotator.routing.price_book import PriceBook
from rotator.routing.provider import Target


class State(SharedState):
    """Extends the shared state with key health and issued clients, and with local state that spans all targets."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.health = KeyHealth(self, rules={})
        self.clients = IssuedClients(self)
        self.in_flight: Counter[str] = Counter()  # by fingerprint; only keys with a call under way
        self.parked = WakeIndex()
        self.prices = PriceBook()
        self.call_limits: dict[str, list[Limit]] = {}  # clients' limits on tokens and money, by their identities
        self.on_quota_spent: Callable[[Target, Key, ClassifiedError], None] = lambda target, key, error: None
        self._has_configured_clients = False

    @property
    def has_several_clients(self) -> bool:
        return self._has_configured_clients or bool(self.clients.by_name)

    def configure(self, settings: Settings) -> None:
        self.health.rules = cooldown_rules(settings.set_aside)
        self._has_configured_clients = bool(settings.clients)
