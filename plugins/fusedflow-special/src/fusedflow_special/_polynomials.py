from collections.abc import Sequence


def polynomial(coefficients: Sequence[float], x: float) -> float:
    """The highest coefficient is first. The loop unrolls, since its length does not depend on `x`."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
