"""MAP@ALL by counting against MAP@ALL by sorting, and the memory that counting needs at NUS-WIDE's size.

python -m benchmarks.retrieval mirflickr25k-lall.mat
"""

from __future__ import annotations

import argparse

import numpy as np
from scipy import io
from scipy.spatial.distance import cdist

import mvdist
from benchmarks.timing import peak_memory, side_by_side


def by_sorting(queries: np.ndarray, database: np.ndarray, asked: np.ndarray, held: np.ndarray) -> float:
    orders, scores = np.argsort(cdist(queries, database, "hamming")), []
    for labels, order in zip(asked, orders, strict=True):
        ranks = 1 + np.flatnonzero((held @ labels > 0)[order])
        scores += [np.mean(np.arange(1, len(ranks) + 1) / ranks)] if len(ranks) else []
    return float(np.mean(scores))


def problem(labels: np.ndarray, queries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """64-bit codes that carry something of the labels."""
    rng, labels = np.random.default_rng(0), labels.astype(np.float32)
    codes = np.sign(
        labels @ rng.standard_normal((labels.shape[1], 64), np.float32)
        + rng.standard_normal((len(labels), 64), np.float32)
    )
    return codes[:queries], codes[queries:], labels[:queries], labels[queries:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", help="MIRFLICKR-25K's labels, under the key LAll")
    labels = io.loadmat(parser.parse_args().labels)["LAll"]
    small = problem(labels, 2000)
    contenders = {"sorting": lambda: by_sorting(*small), "counting": lambda: mvdist.mean_average_precision(*small)}
    seconds = side_by_side(contenders, rounds=3, calls=1, warm_up=1)
    for name, run in contenders.items():
        print(f"2,000 × 18,015 by {name}: {seconds[name]:.3f} s, MAP {run():.4f}")
    print(f"ratio {seconds['sorting'] / seconds['counting']:.1f}×")
    large = problem(np.resize(labels, (186_577, labels.shape[1])), 2100)
    with peak_memory() as peak:
        mvdist.mean_average_precision(*large)
    print(f"2,100 × 184,477: {peak.seconds:.1f} s, {peak.megabytes:.0f} MB in the whole process")


if __name__ == "__main__":
    main()
