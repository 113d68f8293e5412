"""Computes the pauses that grow while something keeps failing."""


def backoff(failures: int, initial: float, maximum: float, factor: float = 2) -> float:
    """Returns the pause after so many failures in a row: `initial` after the first, and `factor` times more each."""
    return min(initial * factor ** min(max(failures - 1, 0), 64), maximum)


def backoff_after(seconds_failing: float, initial: float, maximum: float) -> float:
    """Returns the same doubling pause, from how long the failures have lasted.

    It needs no count, so calls that fail together count once, and replicas agree on it.
    """
    return min(initial + max(seconds_failing, 0), maximum)
