"""Compares limits, prices and lists of models by strictness. An invalid value never counts as the stricter one."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from rotator.config.settings import ClientPolicy, ModelSettings


def number(value: Any) -> float:
    """Returns the value as a number, or NaN, with which every comparison is false."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_limit(value: Any) -> bool:
    """True if the value is a real limit: a positive number, and so neither unset nor 0."""
    return number(value) > 0


def is_within(value: Any, limits: Iterable[Any]) -> bool:
    """True if a limit of `value` allows no more than any of `limits` does."""
    return all(0 < number(value) <= number(limit) for limit in filter(is_limit, limits))


def costs_at_least(price: Any, other: Any) -> bool:
    """True if both are valid prices, and no rate of `price` is lower than the same rate of `other`."""
    rates, others = _rates(price), _rates(other)
    return bool(rates and others) and all(rate >= least for rate, least in zip(rates, others, strict=True))


def model_patterns(models: Any) -> list[str]:
    """Returns the patterns in a client's `models` setting, or [] if it is invalid."""
    try:
        return ClientPolicy(models=models).models
    except ValidationError:
        return []


def allows_no_more(models: Any, allowed: Any) -> bool:
    """True if every model that the patterns in `models` allow is also allowed by those in `allowed`."""
    wider = model_patterns(allowed)
    return "*" in wider or all(
        pattern in wider or (set(pattern).isdisjoint("*?[") and any(fnmatchcase(pattern, other) for other in wider))
        for pattern in model_patterns(models)
    )


def _rates(value: Any) -> list[float]:
    try:
        price = ModelSettings(price=value).price
    except ValidationError:
        return []
    return [price.input if rate is None else rate for rate in price.model_dump().values()] if price else []
