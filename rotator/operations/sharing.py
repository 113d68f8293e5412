"""An operator must see, and change, what every process goes by. Requests need not wait for that, but operators do."""

from rotator.limits.declared import Limit
from rotator.limits.windows import Debit
from rotator.replication.replicator import Replicator

LIMITS_AT_ONCE = 250  # in one commit, which calls may be waiting behind


async def synchronise(store: Replicator) -> None:
    """Save this process's facts and take in the others'. If the store is unreachable, return at once."""
    await store.confirm([])


async def read_windows(store: Replicator, limits: list[Limit]) -> None:
    """Learn what all processes have spent. A store says so in its ruling on any claim, so this claims nothing."""
    for start in range(0, len(limits), LIMITS_AT_ONCE):
        await store.confirm([Debit(limit, expiry=0, amount=0) for limit in limits[start : start + LIMITS_AT_ONCE]])


def is_shared(store: Replicator) -> bool:
    """Whether a change made now reaches other processes and outlives this one."""
    return store.kind != "memory" and not store.degraded


def notes_on_reach(store: Replicator) -> list[str]:
    if store.degraded:
        return ["This holds only in this process until the store is back."]
    return [] if is_shared(store) else ["This holds only in this process, and is lost when it stops."]
