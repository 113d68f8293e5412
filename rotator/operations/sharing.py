"""Tells an operator whether a change reaches other processes, and whether it is saved."""

from rotator.replication.replicator import Replicator


def is_shared(store: Replicator) -> bool:
    """Whether a change made now reaches other processes and outlives this one."""
    return store.kind != "memory" and not store.is_unreachable


def notes_on_reach(store: Replicator) -> list[str]:
    """Returns a note for the operator if a change made now applies only to this process."""
    if store.is_unreachable:
        return ["This holds only in this process until the store is back."]
    return [] if is_shared(store) else ["This holds only in this process, and is lost when it stops."]
