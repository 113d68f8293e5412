"""Runs the state machine of every key. The states are the ones that the admin API shows.

              limited                 time is up               answered
    ready  ------------>  cooling    ----------->  on_trial  ----------->  ready
           ------------>  set_aside
              rejected        '---------------- a probe is answered ------^

`TRANSITIONS` below is the whole table. An event that a state does not list changes nothing, so the late answer to a
call that was sent before a cooldown began does not end it.

Each cooldown has its own copy of the machine: a key may be out of quota for one model, and failing large prompts on
another. A call may use the key if none of the cooldowns that cover the call blocks it. A key on trial carries one call
at a time. Any cooldown may be wrong, so while there is demand for the key, an occasional call goes to it as a probe.
An operator's pause overrides all of this.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, StrEnum, auto
from math import inf

from rotator.backoff import backoff_after
from rotator.failures.demand import Demand, Scope
from rotator.failures.rules import LIMITS, SET_ASIDE, Kind
from rotator.model.key import Key
from rotator.pool.health import cooldowns
from rotator.pool.health.cooldowns import ALL_MODELS, MAX_PROBE_GAP_SECONDS, Cause, Cooldown, CooldownRule, Switch
from rotator.pool.hold import Hold, LastResort
from rotator.replication.replicated_map import Codec
from rotator.replication.shared_state import SharedState


class KeyState(StrEnum):
    """The state of a key for one model and kind of call. Only in the first two does it take ordinary calls."""

    READY = "ready"
    ON_TRIAL = "on_trial"
    COOLING = "cooling"
    SET_ASIDE = "set_aside"
    PAUSED = "paused"


class Event(Enum):
    """What can happen to a key."""

    LIMITED = auto()
    REJECTED = auto()
    TIME_UP = auto()
    ANSWERED = auto()
    PROBE_ANSWERED = auto()
    FORGOTTEN = auto()
    RESET = auto()


_FAILED = {Event.LIMITED: KeyState.COOLING, Event.REJECTED: KeyState.SET_ASIDE}
_LIFTED = {Event.PROBE_ANSWERED: KeyState.READY, Event.RESET: KeyState.READY}

TRANSITIONS = {
    KeyState.READY: _FAILED,
    KeyState.COOLING: {Event.TIME_UP: KeyState.ON_TRIAL, **_LIFTED},
    KeyState.SET_ASIDE: {Event.TIME_UP: KeyState.ON_TRIAL, **_LIFTED},
    KeyState.ON_TRIAL: {Event.ANSWERED: KeyState.READY, Event.FORGOTTEN: KeyState.READY, **_FAILED, **_LIFTED},
}

TRIAL_SECONDS = 2.0  # errors come quickly, so a trial call stops blocking other calls after this long
SAME_INCIDENT_SECONDS = 10.0  # cooldowns of one kind that began this close together are lifted together
MAX_COOLDOWNS_OF_ONE_OWNER = 512  # a bound is needed because callers choose the model names
REMEMBER_SWITCHES = 366 * 86400


def state_of(cooldown: Cooldown, time: float) -> KeyState:
    """Returns the state that a cooldown puts its key in at that time."""
    state = KeyState.READY
    began = Event.REJECTED if cooldown.kind in SET_ASIDE else Event.LIMITED
    for at, event in (
        (cooldown.since, began),
        (cooldown.until, Event.TIME_UP),
        (cooldown.forgotten_at, Event.FORGOTTEN),
    ):
        if time >= at:
            state = TRANSITIONS[state].get(event, state)
    return state


class KeyHealth:
    """Holds every key's cooldowns and pause, and replicates them.

    A cooldown's version is its deadline, so when two replicas disagree, the later deadline wins.
    """

    def __init__(self, shared: SharedState, rules: dict[Kind, CooldownRule]) -> None:
        self.rules, self._now = rules, shared.now
        self.on_change: Callable[[str], None] = lambda owner: None
        self.on_reset: Callable[[str, str], None] = lambda fingerprint, group: None
        self._by_owner: dict[str, dict[str, dict[str, Cooldown]]] = {}  # by owner, then model, then name
        self._trials: dict[str, float] = {}  # by cooldown name: until when a trial call has the key to itself
        self._cooldowns = shared.new_map("health", Codec(cooldowns.encode, cooldowns.decode), self._index)
        self._switches = shared.new_map(
            "switch", Codec(Switch._asdict, lambda fields: Switch(**fields)), self._switched
        )
        for old_sort in ("cooldown", "fault"):
            shared.subscribe(old_sort, lambda entry: self._cooldowns.merge(cooldowns.upgraded(entry, self.rules)))

    # Queries

    def has_record_of(self, key: Key) -> bool:
        """Returns whether the key has any cooldown, or is on trial. Most keys have none."""
        return key.fingerprint in self._by_owner or key.group in self._by_owner

    def is_paused(self, key: Key) -> bool:
        switches = self._switches.values
        return bool(switches) and (switch := switches.get(f"{key.fingerprint}|")) is not None and switch.paused

    def of(self, key: Key) -> Iterator[Cooldown]:
        """Yields the key's cooldowns on every model, those that are over included."""
        for owner in _owners(key):
            for by_name in self._by_owner.get(owner, {}).values():
                yield from by_name.values()

    def on_model(self, key: Key, model: str) -> list[Cooldown]:
        """Returns the key's cooldowns that apply to the model, including those that are over."""
        if not self.has_record_of(key):
            return []
        tables = [self._by_owner.get(owner, {}) for owner in _owners(key)]
        names = {ALL_MODELS, model, cooldowns.variants_of(model)}
        found = (cooldown for table in tables for name in names for cooldown in table.get(name, {}).values())
        # Under a wildcard such as `*:free`, only limits count. A caller could create any other kind of cooldown there,
        # by requesting the wildcard as a model name.
        return [cooldown for cooldown in found if cooldown.model in (ALL_MODELS, model) or cooldown.kind in LIMITS]

    def holds(self, key: Key, model: str, demand: Demand, now: float) -> list[Hold]:
        """Returns the reasons, if any, why a pause, a cooldown or a trial keeps this call from the key."""
        if self.is_paused(key):
            return [Hold(inf, Kind.PAUSED, key.fingerprint)]
        holds = []
        for cooldown in self.on_model(key, model):
            if not cooldown.scope.covers(demand):
                continue
            if self._trials and now < (busy_until := self._trials.get(cooldown.name, 0)):
                last_resort = LastResort.PROBE if now < cooldown.until else LastResort.IGNORE
                holds.append(Hold(busy_until, Kind.BUSY, cooldown.owner, last_resort=last_resort))
            elif now < cooldown.until:
                holds.append(_as_hold(cooldown))
        return holds

    # Events

    def on_sent(self, key: Key, model: str, demand: Demand, now: float) -> bool:
        """Records a new call on the key. Returns True if the call is a probe, and then schedules the next probe."""
        is_probe = False
        for cooldown in self._covering(key, model, demand):
            if now < cooldown.until:
                is_probe, first = True, self.rules[cooldown.kind].first_probe
                gap = backoff_after(now - cooldown.since, first, MAX_PROBE_GAP_SECONDS)
                self._put(cooldown._replace(probe_at=now + gap if first < inf else cooldown.until))
            # Other calls wait for the result of a trial call, or of a probe of a provisional cooldown.
            if state_of(cooldown, now) is KeyState.ON_TRIAL or (cooldown.provisional and now < cooldown.until):
                self._trials[cooldown.name] = now + TRIAL_SECONDS
        return is_probe

    def end_trial(self, key: Key, model: str, demand: Demand) -> None:
        """Lets another call go to a key on trial."""
        if self._trials:
            for cooldown in self._covering(key, model, demand):
                self._trials.pop(cooldown.name, None)

    def cool(self, key: Key, model: str, cause: Cause) -> None:
        """Starts or extends a cooldown.

        If the key has an active cooldown of the same kind with a different scope, the scope that covers both cools too.
        """
        owner, model = cooldowns.subject_of(key, model, self.rules[cause.kind])
        new, now = self._begin(owner, model, cause), self._now()
        for other in self.on_model(key, model):
            joined = other.scope.joined(new.scope)
            if other.kind is new.kind and now < other.until and joined not in (other.scope, new.scope):
                self._begin(owner, model, cause._replace(seconds=min(other.until, new.until) - now, scope=joined))

    def widen(self, key: Key, model: str, cause: Cause, scope: Scope) -> bool:
        """Makes the cooldown that `cause` started certain, and moves it to `scope`. Returns False if none is active."""
        owner, model = cooldowns.subject_of(key, model, self.rules[cause.kind])
        found = self._cooldowns.values.get(cooldowns.name_of(owner, model, cause.kind, cause.scope))
        if found is None or found.until <= self._now():
            return False
        if found.provisional or scope != found.scope:
            if scope != found.scope:
                self._cooldowns.remove(found.name)
            self._begin(owner, model, Cause(cause.kind, found.detail, found.until - self._now(), scope))
        return True

    def lift(self, answered: Iterable[Cooldown], event: Event, sent_at: float) -> list[Cooldown]:
        """Applies an event to each cooldown in the state that it had at `sent_at`. Returns the cooldowns that ended."""
        ended = [one for one in answered if TRANSITIONS[state_of(one, sent_at)].get(event) is KeyState.READY]
        for cooldown in ended:
            self._cooldowns.remove(cooldown.name)
        return ended

    def lift_alike(self, lifted: Cooldown, keys: Iterable[Key]) -> None:
        """Ends these keys' cooldowns that have the same kind as `lifted` and began at about the same time.

        They most likely come from one incident, which a probe has just shown to be over.
        """
        for key in keys:
            alike = [
                other
                for other in self.on_model(key, lifted.model)
                if other.kind is lifted.kind and abs(other.since - lifted.since) <= SAME_INCIDENT_SECONDS
            ]
            self.lift(alike, Event.PROBE_ANSWERED, self._now())

    def switch(self, key: Key, *, paused: bool, reset: bool) -> None:
        """Pauses or resumes a key on every replica. With `reset`, also clears its cooldowns and learned state."""
        now, old = self._now(), self._switches.values.get(f"{key.fingerprint}|")
        reset_at = now if reset else old.reset_at if old else 0
        self._switches.put(f"{key.fingerprint}|", Switch(paused, reset_at, key.group), now, now + REMEMBER_SWITCHES)

    def _covering(self, key: Key, model: str, demand: Demand) -> list[Cooldown]:
        return [cooldown for cooldown in self.on_model(key, model) if cooldown.scope.covers(demand)]

    def _begin(self, owner: str, model: str, cause: Cause) -> Cooldown:
        """Starts a cooldown, or merges the cause into the active one of the same name. Returns the result."""
        rule, now = self.rules[cause.kind], self._now()
        old = self._cooldowns.values.get(cooldowns.name_of(owner, model, cause.kind, cause.scope))
        failing_since = old.failing_since if old and now < old.forgotten_at else now
        usual = backoff_after(now - failing_since, rule.initial, rule.maximum)
        until = now + (usual if cause.seconds is None else cause.seconds)
        since, probe_at, provisional = now, min(now + rule.first_probe, until), cause.provisional
        if old and now < old.until:
            since, provisional = old.since, old.provisional and provisional
            probe_at = old.probe_at if old.probe_at < old.until else min(since + rule.first_probe, until)
            if until <= old.until and provisional == old.provisional:
                return old
            until = max(until, old.until)
        times = (failing_since, since, until, probe_at, until + rule.on_trial_for)
        new = Cooldown(owner, model, cause.kind, cause.scope, *times, cause.detail, provisional)
        self._put(new)
        if not old:
            self._evict_if_full(owner)
        return new

    def _put(self, cooldown: Cooldown) -> None:
        # Callers can invent any number of model names, so cooldowns for unknown models stay in this process.
        shared = cooldown.kind is not Kind.NO_MODEL
        self._cooldowns.put(cooldown.name, cooldown, cooldown.until, cooldown.forgotten_at, shared=shared)

    def _evict_if_full(self, owner: str) -> None:
        """Evicts one cooldown if the owner has too many: an expired one first, then one that is for a single model."""
        tables = self._by_owner[owner].values()
        if sum(map(len, tables)) > MAX_COOLDOWNS_OF_ONE_OWNER:
            now, found = self._now(), (cooldown for by_name in tables for cooldown in by_name.values())
            spare = min(found, key=lambda one: (now < one.until, not one.model, one.kind not in SET_ASIDE, one.until))
            self._cooldowns.forget(spare.name)

    def _index(self, name: str, old: Cooldown | None, new: Cooldown | None) -> None:
        """Updates `_by_owner` when a cooldown is added, changed or removed, here or on another replica."""
        self._trials.pop(name, None)
        if new:
            self._by_owner.setdefault(new.owner, {}).setdefault(new.model, {})[name] = new
            self.on_change(new.owner)
        elif old:
            by_model = self._by_owner[old.owner]
            del by_model[old.model][name]
            if not by_model[old.model]:
                del by_model[old.model]
            if not by_model:
                del self._by_owner[old.owner]
            self.on_change(old.owner)

    def _switched(self, name: str, old: Switch | None, new: Switch | None) -> None:
        """Applies a pause, resume or reset that was made here or on another replica."""
        fingerprint = name.removesuffix("|")
        if new and new.reset_at > (old.reset_at if old else 0):
            tables = [
                by_name for owner in {fingerprint, new.group} for by_name in self._by_owner.get(owner, {}).values()
            ]
            self.lift([cooldown for by_name in tables for cooldown in by_name.values()], Event.RESET, new.reset_at)
            self.on_reset(fingerprint, new.group)
        self.on_change(fingerprint)
        if new:
            self.on_change(new.group)


def _owners(key: Key) -> tuple[str, ...]:
    return (key.fingerprint,) if key.group == key.fingerprint else (key.fingerprint, key.group)


def _as_hold(cooldown: Cooldown) -> Hold:
    last_resort = LastResort.PROBE if cooldown.provisional else LastResort.NOTHING
    if cooldown.kind is Kind.HANGING:
        last_resort = LastResort.IGNORE
    fields = (cooldown.until, cooldown.kind, cooldown.owner, cooldown.detail, cooldown.probe_at)
    return Hold(*fields, last_resort, cooldown.scope, is_cooldown=True)
