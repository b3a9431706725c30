"""How often the 95% intervals hold the truth, in seeded simulations.

    python scripts/coverage.py [TRIALS]

Prints the tables of docs/statistics.md. Each document has a difficulty of its own, which all its
tokens share, and each token adds skewed noise. The true loss is 3.
"""

import sys
from functools import cache

import numpy as np

from seqtool.metrics.intervals import RatioSample
from seqtool.metrics.proportions import paired_interval, share_interval

LENGTHS = {
    "equal": lambda random, n: np.full(n, 200),
    "log-normal, sigma 1": lambda random, n: random.lognormal(5, 1, n),
    "log-normal, sigma 2": lambda random, n: random.lognormal(5, 2, n),
    "Pareto, alpha 1.2": lambda random, n: 20 * (1 + random.pareto(1.2, n)),
    "one in ten 100x longer": lambda random, n: np.where(random.random(n) < 0.1, 5000, 50),
}
DOCUMENTS = (5, 10, 30, 100, 1000)
TRUE_LOSS = 3.0
ITEMS = (50, 100, 300, 1000)
ACCURACIES = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
# The items that B gains and loses, as shares of A's right or wrong items, whichever are fewer.
FLIPS = ((0.1, 0.1), (0.3, 0.1), (0.5, 0.5), (0.9, 0.3))
_SHARE_TRIALS = 4000


def coverage(lengths, documents, trials, seed=0):
    """The share of trials covered by seqtool's interval, a document bootstrap, and by tokens."""
    random = np.random.default_rng(seed)
    covered = np.zeros(3)
    for _ in range(trials):
        sizes = np.ceil(lengths(random, documents)).astype(int)
        # Token losses are exponential about the document's mean, so their sum is a gamma.
        means = random.gamma(36, TRUE_LOSS / 36, documents)
        sums = random.gamma(sizes, means)
        loss = sums.sum() / sizes.sum()

        sample = RatioSample()
        for amount, size in zip(sums.tolist(), sizes.tolist(), strict=True):
            sample.add(amount, size)
        drawn = random.integers(documents, size=(400, documents))
        lower, upper = np.quantile(sums[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975])
        token_variance = np.average(means**2 + (means - loss) ** 2, weights=sizes)

        error = abs(loss - TRUE_LOSS)
        covered += [
            error <= sample.margin(),
            lower <= TRUE_LOSS <= upper,
            error <= 1.96 * np.sqrt(token_variance / sizes.sum()),
        ]
    return covered / trials


def share_coverage(items: int, accuracy: float) -> list[float]:
    hits = np.random.default_rng(0).binomial(items, accuracy, _SHARE_TRIALS).tolist()
    ends = np.array([share_interval(count, items) for count in hits])
    return [np.mean((ends[:, 0] <= accuracy) & (accuracy <= ends[:, 1]))]


def difference_coverage(items: int, accuracy: float) -> list[float]:
    """One share of trials for each of FLIPS."""
    random, interval, shares = np.random.default_rng(0), cache(paired_interval), []
    for gained, lost in np.array(FLIPS) * min(accuracy, 1 - accuracy):
        counts = random.multinomial(items, [gained, lost, 1 - gained - lost], _SHARE_TRIALS)
        ends = np.array([interval(up, down, items) for up, down, _ in counts.tolist()])
        shares.append(np.mean((ends[:, 0] <= gained - lost) & (gained - lost <= ends[:, 1])))
    return shares


def main():
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print("| Lengths |", " | ".join(f"{n:,} documents" for n in DOCUMENTS), "|")
    print("|---" * (len(DOCUMENTS) + 1) + "|")
    for name, lengths in LENGTHS.items():
        shares = [100 * coverage(lengths, n, trials) for n in DOCUMENTS]
        cells = ["**{:.1f}** / {:.0f} / {:.0f}".format(*share) for share in shares]
        print(f"| {name} |", " | ".join(cells), "|")
    print("\n| Interval |", " | ".join(f"{n:,} items" for n in ITEMS), "|")
    print("|---" * (len(ITEMS) + 1) + "|")
    for name, covered in (("accuracy", share_coverage), ("paired difference", difference_coverage)):
        shares = [
            100 * np.concatenate([covered(n, accuracy) for accuracy in ACCURACIES]) for n in ITEMS
        ]
        print(f"| {name} |", " | ".join(f"{s.mean():.1f} ({s.min():.1f})" for s in shares), "|")


if __name__ == "__main__":
    main()
