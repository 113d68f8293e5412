"""Divides the bill of one call between its texts."""


def share_out(total: int, weights: list[int]) -> list[int]:
    """Returns whole shares in proportion to the weights. The largest remainders round up, so they sum exactly."""
    whole = sum(weights)
    shares = [total * weight // whole for weight in weights]
    by_remainder = sorted(range(len(weights)), key=lambda index: total * weights[index] % whole, reverse=True)
    for index in by_remainder[: total - sum(shares)]:
        shares[index] += 1
    return shares
