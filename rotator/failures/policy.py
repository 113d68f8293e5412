"""Decides a request's next step, from its attempt log. It is a pure function: the retry loop does what it returns.

`RETRIES` below has a row for each kind of error. A row says how many keys may give that error before the request
leaves the target, and whether a key that gave it may be asked again. To predict what a request does:

1. Untried keys come first, outside the retry budget. After every two keys that fail, the alias's next target is first.
2. A key that failed is asked again only as its row allows, and only once no untried key of its priority is free.
3. The request leaves a target early when the errors show that the request itself is at fault.
4. With no key left in time, it tries once more with keys that are hanging or provisionally cooling, and then it fails.

docs/failures.md has the same table for users, and a test keeps the two equal.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Generic, NamedTuple

from rotator.backoff import backoff
from rotator.failures.attempt_log import AttemptLog, FailedCall, NoKey, TargetView, Trust, V, last_of_each_key
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import ANY_KEY, KeyChoice
from rotator.failures.rules import KEY_FAULTS, LIMITS, PROVIDER_FAULTS, Certainty, ClientError, Kind


class SameKey(Enum):
    """When a key that gave an error may be asked again by the same request."""

    NEVER = auto()
    WHEN_FREE = auto()  # when its cooldown ends, for as long as the request may wait
    AFTER_BACKOFF = auto()
    AT_ONCE = auto()


class Retry(NamedTuple):
    """How one kind of error is retried."""

    keys: float  # how many keys may give this error before the request leaves the target
    same_key: SameKey
    repeats: int = 0  # how many calls may go to keys that have already failed, in total
    billed: bool = False  # the call may be charged for, so calls to untried keys use up the repeats too


MAX_KEYS = 16

RETRIES = {
    Kind.RATE: Retry(inf, SameKey.WHEN_FREE),
    Kind.QUOTA: Retry(inf, SameKey.WHEN_FREE),
    Kind.NO_CREDIT: Retry(inf, SameKey.NEVER),
    Kind.BAD_KEY: Retry(inf, SameKey.NEVER),
    Kind.NO_ACCESS: Retry(inf, SameKey.NEVER),
    Kind.NO_MODEL: Retry(3, SameKey.NEVER),
    Kind.OVER_TOKEN_LIMIT: Retry(8, SameKey.NEVER),
    Kind.UNAFFORDABLE: Retry(8, SameKey.NEVER),
    Kind.FOREIGN: Retry(8, SameKey.NEVER),
    Kind.CALLER: Retry(MAX_KEYS, SameKey.NEVER),
    Kind.BATCH_TOO_LARGE: Retry(MAX_KEYS, SameKey.NEVER),
    Kind.NO_ROUTE: Retry(MAX_KEYS, SameKey.NEVER),
    Kind.BLOCKED: Retry(MAX_KEYS, SameKey.NEVER),
    Kind.DOWN: Retry(MAX_KEYS, SameKey.AFTER_BACKOFF, repeats=5),
    Kind.UNREACHABLE: Retry(MAX_KEYS, SameKey.AFTER_BACKOFF, repeats=3),
    Kind.EMPTY: Retry(MAX_KEYS, SameKey.AFTER_BACKOFF, repeats=2, billed=True),
    Kind.TIMEOUT: Retry(MAX_KEYS, SameKey.AFTER_BACKOFF, repeats=1, billed=True),
    Kind.LOADING: Retry(inf, SameKey.WHEN_FREE),
    Kind.STALE: Retry(MAX_KEYS, SameKey.AT_ONCE, repeats=3),
}

MAX_REWRITES = 6  # providers name one unknown field at a time
MAX_PROBES = 2  # probes of cooling keys that one request may make
FREE_CALLS = 2  # a request's first calls, which are not charged to the retry budget
KEEPS_ITS_PLACE = 2  # after more rate limits than this, the request may be their cause and loses its queue place
# All in seconds.
INITIAL_REPEAT_PAUSE, INITIAL_LIMIT_PAUSE, MAX_PAUSE_SECONDS = 0.1, 0.25, 4.0
BUDGET_POLL, MAX_BUDGET_WAIT_SECONDS = 0.25, 6.0


class Option(NamedTuple, Generic[V]):
    """A target that the next call may go to, and which of its keys."""

    view: V
    keys: KeyChoice


class Send(NamedTuple, Generic[V]):
    """Send the request with the first key that becomes free for any of the options. Earlier options win a tie."""

    options: list[Option[V]]
    queued_at: float  # the time that orders it in the queue for a key
    retry_at: float = inf  # when there will be more options; the wait for a key ends then, or at the deadline


class Wait(NamedTuple):
    """Pause, and then ask again."""

    until: float


@dataclass(frozen=True)
class RewriteRequest(Generic[V]):
    """Change the request as its last error asks."""

    cause: FailedCall[V]


@dataclass(frozen=True)
class Fail(Generic[V]):
    """End the request with this call's error or, if `cause` is None, with the reason why no key was available."""

    cause: FailedCall[V] | None


class _Prospect(NamedTuple, Generic[V]):
    """The retry options that remain on one target."""

    option: Option[V] | None  # None while every key must wait for a repeat
    retry_at: float = inf
    setbacks: int = 0  # grows with the request's failures here; the target with the fewest goes first


def next_step(log: AttemptLog[V], views: Sequence[V], now: float) -> Send[V] | Wait | RewriteRequest[V] | Fail[V]:
    """Returns what the request does next. `views` are its targets, in the alias's order."""
    if not log.events:
        in_order = sorted(views, key=lambda view: view.is_breaker_open(now)) if len(views) > 1 else views
        if log.cut_by:
            return Send(_after_a_cut(in_order, log.cut_by), log.began)
        return Send([Option(view, ANY_KEY) for view in in_order], log.began)

    last, calls = log.events[-1], log.by_target()
    prospects = {view.target: _prospect(log, view, calls.get(view.target, []), now) for view in views}
    if refused := next((call for call in log.calls if call.error.is_final), None):
        return Fail(refused)
    if isinstance(last, FailedCall):
        if last.has_rewrite and log.rewrites < MAX_REWRITES:
            return RewriteRequest(last)
        if not prospects[last.view.target] and _no_target_would_take(last, views[0]):
            return Fail(last)
    still_open = [prospect for prospect in prospects.values() if prospect]
    if isinstance(last, NoKey) and now < last.retry_at < inf:
        return Wait(last.retry_at)
    found_no_key = isinstance(last, NoKey) and last.retry_at == inf
    if not still_open or (isinstance(last, NoKey) and found_no_key and last.was_last_resort):
        return Fail(_call_to_report(log))

    retry_at = min(prospect.retry_at for prospect in still_open)
    if not (options := _in_order(still_open, now)):
        return Wait(retry_at)
    may_probe = sum(call.was_probe for call in log.calls) < MAX_PROBES
    options = [Option(view, keys._replace(may_probe=may_probe, last_resort=found_no_key)) for view, keys in options]
    return Send(options, _queued_at(log), retry_at)


def retry_for(error: ClassifiedError, view: TargetView) -> Retry:
    """Returns the row of `RETRIES` for an error. A key fault that is only a guess is retried like a caller error."""
    if error.kind in KEY_FAULTS - LIMITS and not error.blames_the_key:
        return RETRIES[Kind.CALLER]
    if error.kind is Kind.NO_MODEL and view.has_answered:
        return RETRIES[Kind.NO_MODEL]._replace(keys=MAX_KEYS)
    return RETRIES[error.kind]


def wasted(calls: list[FailedCall[V]]) -> list[FailedCall[V]]:
    """Returns the calls that failed for no plain fault of their key. Only these count against a retry budget."""
    return [call for call in calls if call.error.is_unexplained or call.error.kind is Kind.UNREACHABLE]


def _after_a_cut(views: Sequence[V], cut_by: frozenset[str]) -> list[Option[V]]:
    """Returns the options for the rest of an answer: the same target's other keys, the next targets, the same keys."""
    in_order = sorted(views, key=lambda view: not view.has_key_other_than(cut_by))
    return [Option(view, KeyChoice(avoided=cut_by)) for view in in_order]


def _prospect(log: AttemptLog[V], view: V, calls: list[FailedCall[V]], now: float) -> _Prospect[V] | None:
    """Returns the retry options that remain on the target, or None if the request has left it."""
    if not calls:
        return _Prospect(Option(view, ANY_KEY))
    if should_leave_target(view, calls, now):
        return None
    faults = [call for call in calls if retry_for(call.error, view).same_key is SameKey.AFTER_BACKOFF]
    failures, faulted = wasted(calls), frozenset(call.key for call in faults)
    is_free = not faults or len(failures) < FREE_CALLS or _has_recovered(view, since=faults[-1].ended)
    repeat_at = _repeat_at(log, view, faults, now, is_free=is_free) if faults else inf
    if calls[-1].error.kind is Kind.UNREACHABLE and now < repeat_at:  # the address is the same for every key
        return _Prospect(None, repeat_at) if repeat_at < inf else None

    free_at = _when_keys_may_be_asked(log, view, calls, repeat_at)
    excluded = frozenset(key for key, at in free_at.items() if at > now)
    tried = len({call.key for call in failures})
    has_untried = len(free_at) < view.key_count and calls[-1].error.kind is not Kind.UNREACHABLE
    keys = KeyChoice(
        preferred=_control_key(view, calls[-1], free_at),
        avoided=faulted if has_untried else faulted & {calls[-1].key},
        excluded=excluded,
        charged=frozenset() if is_free else faulted,
        rate_limits=sum(call.error.kind in (Kind.RATE, Kind.QUOTA) or call.error.may_be_limit for call in calls),
    )
    retry_at = min((at for at in free_at.values() if at > now), default=inf)
    return _Prospect(Option(view, keys), retry_at, tried // 2 + (0 if has_untried else len(failures)))


def should_leave_target(view: TargetView, calls: list[FailedCall[V]], now: float) -> bool:
    """Returns whether asking the target again would be a waste."""
    last, by_key = calls[-1], last_of_each_key(calls)
    retry, rows = retry_for(last.error, view), [retry_for(call.error, view) for call in by_key]
    if retry.keys == inf:
        return False
    if sum(row.keys == retry.keys for row in rows) >= retry.keys:
        return True
    ruled_out = sum(row.same_key is SameKey.NEVER for row in rows)
    if ruled_out >= (1 if view.demand.required else view.key_count):
        return True
    if not last.error.is_unexplained:
        return False
    is_rationed = len(wasted(calls)) >= FREE_CALLS and view.has_scarce_quota and not view.has_retry_budget(now)
    return is_rationed or _is_request_at_fault(last, by_key)


def _is_request_at_fault(last: FailedCall[V], by_key: list[FailedCall[V]]) -> bool:
    """Returns whether an error that could be the key's fault or the request's is shown to be the request's."""
    error = last.error
    believed = [call for call in by_key if call.trust in (Trust.UNTESTED, Trust.GOOD, Trust.PROVEN)]
    two_keys_agree = sum(call.error.is_like(error) for call in believed) >= 2
    if error.kind in PROVIDER_FAULTS:
        is_our_own_block = error.code == "rotator_loop" or (error.kind is Kind.BLOCKED and not error.replied)
        if is_our_own_block or (last.is_divisible and last.is_suspected):
            return True
        # Keep retrying a 5xx: it is cheap, and one account's keys often fail together. Our own timeouts may be billed.
        return error.has_hung and two_keys_agree
    is_plain = error.client_error or (error.kind is Kind.BATCH_TOO_LARGE and error.certainty is not Certainty.GUESS)
    if (is_plain or last.is_suspected) and last.trust not in (Trust.UNTESTED, Trust.DOUBTED):
        return True
    return last.trust is Trust.PROVEN or two_keys_agree


def _no_target_would_take(call: FailedCall[V], first: TargetView) -> bool:
    """Returns whether the error ends the request. MALFORMED does only from the first target: others may be stricter."""
    kind = call.error.client_error
    return kind is ClientError.POLICY or (kind is ClientError.MALFORMED and call.view.target == first.target)


def _has_recovered(view: TargetView, since: float) -> bool:
    """Returns whether the target is answering this client again, so that a repeat cannot worsen an outage."""
    return view.answered_client_since(since) and not view.has_scarce_quota


def _repeat_at(
    log: AttemptLog[V], view: TargetView, faults: list[FailedCall[V]], now: float, *, is_free: bool
) -> float:
    """Returns when the keys that got a provider fault may be retried, or infinity if they may not."""
    last, retry = faults[-1], RETRIES[faults[-1].error.kind]
    first_calls = 1 if last.error.kind is Kind.UNREACHABLE else len({call.key for call in faults})
    repeats = len(faults) - first_calls
    if last.is_divisible and last.error.is_unexplained:
        retry = retry._replace(repeats=1, billed=True)
    # A 503 from a known rate limiter is waited out like a 429, with no cap on repeats.
    is_limited = last.error.may_be_limit and view.is_paced(last.key) and not last.is_divisible
    if (len(faults) - 1 if retry.billed else repeats) >= retry.repeats and not is_limited:
        return inf
    usual = backoff(repeats, INITIAL_REPEAT_PAUSE, MAX_PAUSE_SECONDS, factor=4) * last.jitter if repeats else 0
    at = last.ended + max(last.error.wait or 0, usual)
    if at > last.ended and at > log.deadline:
        return inf
    if at > now or is_free or view.has_retry_budget(now):
        return at
    # Out of retry budget: poll until it refills, or until another request finds that the outage is over.
    return now + BUDGET_POLL if now < min(faults[0].ended + MAX_BUDGET_WAIT_SECONDS, log.deadline) else inf


def _when_keys_may_be_asked(
    log: AttemptLog[V], view: TargetView, calls: list[FailedCall[V]], repeat_at: float
) -> dict[str, float]:
    """Returns, for each key that has failed, when the request may ask it again. Cooldowns apply as well."""
    free_at: dict[str, float] = {}
    counts = Counter((call.key, call.error.kind) for call in calls)
    for call in last_of_each_key(calls):
        retry, times = retry_for(call.error, view), counts[call.key, call.error.kind]
        match retry.same_key:
            case SameKey.AFTER_BACKOFF:
                free_at[call.key] = repeat_at
            case SameKey.AT_ONCE if times <= retry.repeats:
                free_at[call.key] = call.ended
            # Past the deadline no key is asked twice: with many keys and short waits, one would always be free.
            case SameKey.WHEN_FREE if call.ended <= log.deadline and call.error.certainty is Certainty.CERTAIN:
                # A request that a key limits twice may be the cause, so it lets other requests try that key first.
                pause = backoff(times - 1, INITIAL_LIMIT_PAUSE, MAX_PAUSE_SECONDS) if times > 1 else 0
                at = call.ended + max(pause, _short_wait(call))
                free_at[call.key] = at if at <= log.deadline + pause else inf
            case _:
                free_at[call.key] = inf
    return free_at


def _short_wait(call: FailedCall[V]) -> float:
    """Returns the stated wait if the request itself must observe it, because the key was given no cooldown."""
    return 0 if call.holds_key else (call.error.wait or 0) * call.jitter


def _control_key(view: TargetView, last: FailedCall[V], tried: dict[str, float]) -> str | None:
    """Returns a key that has been answering, to retry an unexplained error on.

    Otherwise two bad keys in a row would cause a failover, and neither would be marked as failing.
    After a transient provider fault, the key's priority is no later than the failed key's, so no paid key is spent.
    """
    if not last.error.is_unexplained:
        return None
    is_passing = last.error.kind in PROVIDER_FAULTS and not last.error.has_hung
    return view.control_key(tried, as_cheap_as=last.key if is_passing else None)


def _in_order(prospects: list[_Prospect[V]], now: float) -> list[Option[V]]:
    """Sorts the options: fewest setbacks first, then closed circuit breakers first, then in the alias's order."""
    ranked = [(prospect.setbacks, prospect.option) for prospect in prospects if prospect.option]
    return [option for _, option in sorted(ranked, key=lambda pair: (pair[0], pair[1].view.is_breaker_open(now)))]


def _queued_at(log: AttemptLog[V]) -> float:
    """Returns the time that orders the request in the queue: its arrival, unless it keeps hitting rate limits."""
    limited = [call for call in log.calls if call.error.kind in (Kind.RATE, Kind.QUOTA)][KEEPS_ITS_PLACE:]
    return max((call.ended for call in limited if call.error.unit != "requests"), default=log.began)


def _call_to_report(log: AttemptLog[V]) -> FailedCall[V] | None:
    """Returns the call whose error the caller should get, or None if the lack of a key is the better explanation.

    A fault of the provider's comes first, since sending the request again may then help.
    """
    causes = []
    for calls in log.by_target().values():
        telling = [c for c in last_of_each_key(calls) if not c.error.blames_the_key or c.error.kind is Kind.NO_MODEL]
        causes += ([call for call in telling if call.trust is not Trust.DOUBTED] or telling)[-1:]
    faults = [call for call in causes if call.error.kind in PROVIDER_FAULTS]
    last = log.events[-1]
    if isinstance(last, NoKey) and any(why.is_temporary for why in last.unavailable.values()):
        return next((call for call in faults if call.trust is not Trust.DOUBTED), None)
    return next(iter(faults + causes), None)
