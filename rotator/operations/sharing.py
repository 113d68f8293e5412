"""Tells an operator how far a change has reached."""

from rotator.replication.replicator import Replicator


def is_shared(store: Replicator) -> bool:
    """Whether a change made now reaches other processes and outlives this one."""
    return store.kind != "memory" and not store.is_unreachable


def notes_on_reach(store: Replicator) -> list[str]:
    if store.is_unreachable:
        return ["This holds only in this process until the store is back."]
    return [] if is_shared(store) else ["This holds only in this process, and is lost when it stops."]
