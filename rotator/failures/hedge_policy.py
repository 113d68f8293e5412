"""Decides which keys may race a call that is slow to give output. Like the retry policy, it is a pure function."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from rotator.failures.attempt_log import AttemptLog, V
from rotator.failures.demand import KeyChoice
from rotator.failures.policy import Option, should_leave_target

MAX_AT_ONCE = 3  # calls in flight for one request
MAX_HEDGES = 4  # hedges for one slow call, including those that fail


class RunningCall(NamedTuple, Generic[V]):
    """A call that has had no output yet."""

    view: V
    key: str
    priority: int


def hedge_options(
    log: AttemptLog[V], views: Sequence[V], running: Sequence[RunningCall[V]], hedges: int, now: float
) -> list[Option[V]]:
    """Returns where the next hedge may go, after `hedges` earlier ones. The slow call's own target comes first.

    A hedge goes to a key that the request has not used, that nothing holds, and whose priority is no later than the
    slow key's. Only a failure moves a request to a paid key.
    """
    if len(running) >= MAX_AT_ONCE or hedges >= MAX_HEDGES or any(call.error.is_final for call in log.calls):
        return []
    slow, failed, options = running[0], log.by_target(), []
    for view in sorted(views, key=lambda view: view.target != slow.view.target):
        calls = failed.get(view.target, [])
        is_failing = view.target != slow.view.target and view.is_breaker_open(now)
        if not is_failing and not (calls and should_leave_target(view, calls, now)):
            used = [call.key for call in calls] + [call.key for call in running if call.view.target == view.target]
            options.append(
                Option(view, KeyChoice(excluded=frozenset(used), may_probe=False, max_priority=slow.priority))
            )
    return options
