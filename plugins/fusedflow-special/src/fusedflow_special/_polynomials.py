from collections.abc import Sequence


def polynomial(coefficients: Sequence[float], x: float) -> float:
    """Evaluates by Horner's rule, highest coefficient first. The loop unrolls, since its length is static."""
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total
