"""Fits this package's polynomials at Chebyshev nodes, and writes `_coefficients.py`.

python tools/fit_coefficients.py
"""

from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TARGET = Path(__file__).parents[1] / "src/fusedflow_special/_coefficients.py"
ROOT = mp.findroot(mp.digamma, 1.5)
HALF = mp.mpf(1) / 2


def scaled_erfc(t):
    if t == 1:
        return 2 / mp.sqrt(mp.pi)
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.erfc(x) * mp.exp(x * x)


def over_its_roots(t):
    t *= 1 - mp.eps**0.5  # At either end it is 0 / 0.
    return mp.loggamma(t + 1 + HALF) / (t * t - HALF**2)


# name: (what is fitted, function, interval, number of coefficients)
FITS = {
    "ERF": ("erf(x) / x - 1, in x**2", lambda z: 2 / mp.sqrt(mp.pi) * mp.hyp1f1(0.5, 1.5, -z) - 1, (0, 1), 12),
    "ERFCX": ("(1 + 2x) exp(x**2) erfc(x), in (x - 4) / (x + 4)", scaled_erfc, (-1, 1), 24),
    "LOG_GAMMA": (
        "gammaln(x) / (x - 1) / (x - 2), in x - 1.5",
        over_its_roots,
        (-HALF, HALF),
        22,
    ),
    "DIGAMMA": (
        "digamma(x) / (x - its root), in x - 1.5",
        lambda t: mp.digamma(t + 1 + HALF) / (t + 1 + HALF - ROOT),
        (-HALF, HALF),
        22,
    ),
}


def table(name, comment, numbers):
    return f"# {comment}\n{name} = (\n" + "".join(f"    {float(number)!r},\n" for number in numbers) + ")\n"


def main():
    parts = ['"""Written by tools/fit_coefficients.py. Polynomials have their highest coefficient first."""\n']
    for name, (comment, function, interval, count) in FITS.items():
        parts.append(table(name, comment, mp.chebyfit(function, interval, count, asc=False)))
    rest, pieces = ROOT - 1, []
    for dtype in (np.float32, np.float32, np.float64):
        pieces.append(float(dtype(float(rest))))
        rest -= pieces[-1]
    parts.append(table("DIGAMMA_ROOT", "The root less 1, as a sum whose first terms are exact in float32", pieces))
    parts.append(table("BERNOULLI", "B2, B4, ...", map(mp.bernoulli, range(2, 18, 2))))
    TARGET.write_text("\n".join(parts))


if __name__ == "__main__":
    main()
