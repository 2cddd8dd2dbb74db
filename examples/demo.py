"""Two plain NumPy programs, run by NumPy and by fusedflow."""

import sys
import timeit

import numpy as np
from sklearn.datasets import load_digits

import fusedflow as ff


def classify(test, train, one_hot, bandwidth):
    """A kernel-density classifier: the class whose training images lie thickest around each test image."""
    squared_distance = ((test[:, None, :] - train[None, :, :]) ** 2).sum(axis=-1)
    nearest = squared_distance.min(axis=1, keepdims=True)
    density = np.exp((nearest - squared_distance) / (2 * bandwidth**2))
    return np.argmax(density @ one_hot, axis=1)


def normal_cdf(x):
    """Abramowitz and Stegun, formula 26.2.17."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi) * series
    return np.where(x > 0, 1 - tail, tail)


def price_options(spot, strike, years, rate, volatility):
    """Black-Scholes prices of European calls and puts."""
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def compare(title, program, *args):
    compiled = ff.function(program)
    print(f"== {title}\n\n{compiled.explain(*args)}\n")
    ours, theirs = compiled(*args), program(*args)
    difference = np.max(np.abs(np.subtract(ours, theirs)))
    if not difference <= 1e-12:
        sys.exit(f"The answers differ from NumPy's by {difference}")
    slow, fast = (
        min(timeit.repeat(lambda f=f: f(*args), number=1, repeat=n)) for f, n in ((program, 3), (compiled, 30))
    )
    print(f"The answers agree with NumPy's (largest difference {difference:.1g}).")
    print(f"NumPy {slow * 1e3:.1f} ms, fusedflow {fast * 1e3:.1f} ms: {slow / fast:.0f} times as fast.")
    return ours


def main():
    # E. Alpaydin and C. Kaynak's optical digits, from the UCI repository, as scikit-learn ships them.
    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 4 == 0
    test, train, one_hot = images[held_out], images[~held_out], np.eye(10)[labels[~held_out]]
    predicted = compare(f"Classifying {len(test)} digits against {len(train)}", classify, test, train, one_hot, 8.0)
    print(f"Accuracy on the held-out digits: {np.mean(predicted == labels[held_out]):.1%}\n")

    rng = np.random.default_rng(0)
    spot, strike, years = (rng.uniform(low, high, 1_000_000) for low, high in ((5, 30), (1, 100), (0.25, 10)))
    compare("Pricing 1,000,000 options", price_options, spot, strike, years, 0.02, 0.3)


if __name__ == "__main__":
    main()
