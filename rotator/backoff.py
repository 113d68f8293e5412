"""Computes exponential backoff: pauses that grow while something keeps failing."""


def backoff(failures: int, initial: float, maximum: float, factor: float = 2) -> float:
    """Returns the pause after `failures` failures in a row.

    It is `initial` after the first, and is multiplied by `factor` after each further one, up to `maximum`.
    """
    return min(initial * factor ** min(max(failures - 1, 0), 64), maximum)


def backoff_after(seconds_failing: float, initial: float, maximum: float) -> float:
    """Returns a pause that doubles as `backoff`'s does, computed from how long the failures have lasted.

    It needs no count of failures, so calls that fail together count once, and replicas agree on it.
    """
    return min(initial + max(seconds_failing, 0), maximum)
