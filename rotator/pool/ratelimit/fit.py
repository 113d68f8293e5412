"""Finds the limiter that would have taken the calls that were taken, and refused the others.

A history alternates between runs of taken calls and runs of refused calls. A limiter explains a taken run if the run's
highest load is within the limit, and a refused run if its lowest load is above the limit. Several hundred limiters are
tried. The one that leaves the fewest runs unexplained wins, and recent and long runs weigh most.

With little data, many limiters tie. Within one shape the middle one is chosen, as in a binary search. Between shapes
the most generous is chosen, because a refusal exposes a limit that is too high, but nothing exposes one that is too
low.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import log, sqrt
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rotator.pool.ratelimit.history import MAX_FITTED_SECONDS, CallHistory, CallSample
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, Rule, WindowRule
from rotator.pool.ratelimit.samples import Floats, SampleArrays

USUAL_SPANS = (1, 2, 4, 6, 10, 15, 20, 30, 45, 60, 65, 120)  # seconds
SPANS = np.concatenate([np.arange(0.5, 6, 0.5), np.arange(6, 31), np.arange(35, 61, 5), [65, 90, 120]])
DRAINS = np.geomspace(1 / 120, 1000, 80)  # calls a second
NEARBY = np.geomspace(0.88, 1.12, 25)  # multiples of the previous rule's rate
FADING = 0.85  # the weight of a run, relative to the run after it
NEGLIGIBLE = 0.3  # a fit with less error is exact; about the weight of a run with eight runs after it
RARITY_PENALTY = 0.01  # added to the error of the rarer shapes, to break ties
WAIT_PENALTY = 0.5  # added if the limiter could not have stated as long a wait as the provider did
SLOW_DRAIN_PENALTY = 2.0  # added if a bucket would take implausibly long to drain
WORSE_JITTERS = (0.015, 0.03, 0.06, 0.12)  # seconds
JITTER_PENALTY = 0.4  # added to an even-spacing rule's error for each step of WORSE_JITTERS that it needs
STOCK_WAIT = 10  # seconds; a whole-number wait up to this may be a constant that the provider always sends
# If the refused load exceeds the taken load by this factor, it is worth risking a refusal to try the midpoint.
WIDE_GAP = 1.1
CLOSE_ENOUGH = 1.06  # rates within this factor of each other are not worth bisecting
MINUTE = 60  # the most common window, in seconds
PHASES = np.arange(1, 20) / 20
TINY = 1e-6


R = TypeVar("R", bound=Rule)


@dataclass
class Family(Generic[R]):
    """Candidate limiters of one shape, such as sliding windows of different lengths."""

    loads: Floats  # a row for each limiter, and a column for each judged call
    rule: Callable[[int, float, float], R]  # builds a rule from a row, a taken load and a refused load
    to_try: Callable[[list[R]], R]  # picks one of the rules that fit equally well
    handicap: float = 0.0  # added to the error of every limiter in the family
    drains: Floats | None = None  # each row's drain rate, if the limiters are buckets


class Fit(NamedTuple):
    """The best rule of one family, with its score."""

    errors: float
    calls_a_second: float
    rule: Rule
    is_exact: bool  # it leaves no recent run unexplained


def best_fit(history: CallHistory, said: str | None, before: Rule | None, now: float) -> Fit | None:
    """Returns the rule that best explains the refusals, or None if none does much better than having no rule.

    `said` is the unit that the refusals named, if any, and `before` is the rule that was in use.
    """
    if not (sizes := [call.tokens for call in history.calls]):
        return None  # a rule that was adopted from another replica may come without its calls
    units = [said] if said else ["requests", "tokens"] if max(sizes) >= 2 * min(sizes) else ["requests"]
    fits = []
    for unit in units:
        record = SampleArrays(history, unit, said, now)
        if len(record.runs) < 2:
            continue
        families: list[Family[Any]] = [*_windows(record), _buckets(record, before)]
        if unit == "requests":
            families += [_concurrency_caps(record, now), *_unsteady_spacings(record, before)]
        for family in families:
            if fit := _choose(family, record):
                fits.append(fit._replace(errors=fit.errors + RARITY_PENALTY * (unit != units[0])))
    return min(fits, key=lambda fit: (fit.errors, -fit.calls_a_second), default=None)


def _windows(record: SampleArrays) -> Iterator[Family[WindowRule]]:
    """Yields three families: sliding windows, sliding windows that count refused calls, and fixed windows."""

    def family(spans: Floats, edges: Floats | None, counts_refusals: bool, handicap: float) -> Family[WindowRule]:
        def rule(row: int, taken: float, refused: float) -> WindowRule:
            span, edge = float(spans[row]), None if edges is None else float(edges[row])
            slack = min(2 * record.jitter, span / 10) + span / 100
            return WindowRule(record.unit, int(_halfway(taken, refused)), span, edge, counts_refusals, slack)

        loads = record.window_loads(spans, edges, counts_refusals=counts_refusals)
        return Family(loads, rule, partial(_window_to_try, refusal=record.last_refusal), handicap)

    yield family(SPANS, None, False, 0)
    yield family(SPANS, None, True, RARITY_PENALTY)
    # A fixed window is aligned to the clock, or began shortly before a call was taken again. We may wait past the start
    # of a short window without noticing, so every phase of those is tried.
    fixed = [(span, edge) for edge in (0.0, *record.reopenings()[:-4:-1]) for span in SPANS]
    fixed += [(span, span * phase) for span in (1, 2) for phase in PHASES]
    spans, edges = np.array(fixed).T
    yield family(spans, edges, False, 2 * RARITY_PENALTY)


def _buckets(record: SampleArrays, before: Rule | None) -> Family[BucketRule]:
    call, jitter = float(record.amounts.mean()), record.jitter
    nearby = NEARBY * before.rate if before and before.unit == record.unit else np.empty(0)
    drains = np.concatenate([DRAINS * call, nearby, record.rates_between_refusals()])
    drains = drains[drains > 0]

    def rule(row: int, taken: float, refused: float) -> BucketRule:
        # Staying a little below the bucket's capacity loses nothing, since the unused room is still there later.
        limit = _halfway(taken, refused) if record.unit == "tokens" else taken - min(taken - 1, 1) / 2
        drain, is_costly = float(drains[row]), record.last_refusal and record.last_refusal.wait > jitter
        return BucketRule(record.unit, limit, drain, min(2 * jitter, call / drain / 50) if is_costly else 0.0)

    return Family(record.bucket_loads(drains), rule, _bucket_to_try, drains=drains)


def _unsteady_spacings(record: SampleArrays, before: Rule | None) -> Iterator[Family[BucketRule]]:
    """Yields families of even-spacing rules that assume more jitter than was measured.

    A call that is delayed in transit arrives too close to the next one, and we cannot observe that.
    """
    if before is None or before.unit != "requests" or before.limit >= 2:
        return
    drains = NEARBY * before.rate

    def rule(row: int, taken: float, refused: float) -> BucketRule:
        return BucketRule("requests", 1, float(drains[row]), 0)

    for step, jitter in enumerate(WORSE_JITTERS, 1):
        yield Family(record.spacing_loads(drains, jitter), rule, _bucket_to_try, step * JITTER_PENALTY)


def _concurrency_caps(record: SampleArrays, now: float) -> Family[ConcurrencyRule]:
    def rule(row: int, taken: float, refused: float) -> ConcurrencyRule:
        return ConcurrencyRule("requests", int(_halfway(taken, refused)), record.usual_seconds(now))

    return Family(record.concurrency_loads(), rule, lambda rules: rules[0])


def _halfway(taken: float, refused: float) -> float:
    """Returns the limit to try: the midpoint of a wide gap between the two loads, or else the load that was taken."""
    return (taken + refused) / 2 if refused > WIDE_GAP * taken else taken


def _choose(family: Family[R], record: SampleArrays) -> Fit | None:
    """Returns the family's best rule, or None if its error is more than half that of having no rule."""
    refused = record.refused[record.runs]
    lengths = np.diff(record.runs, append=len(record.refused))
    weights = FADING ** np.arange(len(refused))[::-1] * (1 + np.log(lengths))
    peaks = np.maximum.reduceat(family.loads, record.runs, axis=1)[:, ~refused]
    troughs = np.minimum.reduceat(family.loads, record.runs, axis=1)[:, refused]

    # The best limit is the peak of some taken run, so each peak is tried. The further a taken run exceeds a limit, the
    # larger the error.
    limits = peaks[:, :, None] + TINY
    excess = peaks[:, None, :] / limits
    too_low = np.where(excess > 1, 1 + np.log(np.maximum(excess, 1)), 0)
    by_limit = too_low @ weights[~refused] + (troughs[:, None, :] <= limits) @ weights[refused]
    if family.drains is not None:  # a deep enough bucket that hardly drains explains any last refusal
        by_limit += SLOW_DRAIN_PENALTY * (peaks > family.drains[:, None] * MAX_FITTED_SECONDS * 1.25)
    errors = by_limit.min(axis=1) + family.handicap
    if errors.min() > weights[refused].sum() / 2:
        return None

    rules = []
    for row in np.flatnonzero(errors <= errors.min() + TINY):
        taken = peaks[row, by_limit[row].argmin()]
        rules.append(family.rule(int(row), float(taken), float(troughs[row][troughs[row] > taken + TINY].min())))
    fitting_wait = [rule for rule in rules if _accounts_for_wait(rule, record.last_refusal)]
    rule = family.to_try(fitting_wait or rules)
    score, is_exact = round(float(errors.min()), 6), bool(errors.min() - family.handicap < NEGLIGIBLE)
    return Fit(score + WAIT_PENALTY * (not fitting_wait), rule.rate / record.amounts.mean(), rule, is_exact)


def _accounts_for_wait(rule: Rule, refusal: CallSample | None) -> bool:
    """Returns whether a limiter with this rule could have stated the refusal's wait."""
    if refusal is None or (refusal.wait <= STOCK_WAIT and refusal.wait == int(refusal.wait)):
        return True
    longest = rule.memory if refusal.until_reset else rule.longest_wait(refusal.amount(rule.unit))
    return longest >= 0.85 * refusal.wait


def _window_to_try(windows: list[WindowRule], refusal: CallSample | None) -> WindowRule:
    spans = {window.span for window in windows}
    if refusal and refusal.wait == max(spans):  # it reopened just when the provider said
        wanted = refusal.wait
    elif max(spans) == SPANS[-1]:  # it has not been seen to reopen
        wanted = min(spans.intersection(USUAL_SPANS))
    else:
        wanted = MINUTE if MINUTE in spans else (min(spans) + max(spans)) / 2
    return min(windows, key=lambda window: abs(window.span - wanted))


def _bucket_to_try(buckets: list[BucketRule]) -> BucketRule:
    buckets = [bucket for bucket in buckets if bucket.limit < 1 + TINY] or buckets  # no burst has been seen
    slowest, fastest = min(bucket.drain for bucket in buckets), max(bucket.drain for bucket in buckets)
    wanted = slowest if fastest < CLOSE_ENOUGH * slowest else sqrt(slowest * fastest)
    return min(buckets, key=lambda bucket: abs(log(bucket.drain / wanted)))
