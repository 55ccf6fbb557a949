"""Time the public functions and commands on small and large inputs.

The last line compares the confidence bounds of a million points with SciPy's.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import beta

from paper_repro import DPA, DPSGD, GaussianSmoothing, certified_radius, certify, compose, plan, tradeoff
from paper_repro.theory.confidence import probability_bounds
from paper_repro.theory.dpsgd_pairs import training_losses

TRAINING, NOISE = DPSGD(sampling_rate=0.004, noise_multiplier=2.5, steps=2000), GaussianSmoothing(sigma=0.25)
LOUD = DPSGD(sampling_rate=128 / 60_000, noise_multiplier=112.0, steps=3750)


def timed(name, action, *args, **options):
    training_losses.cache_clear()
    start = time.perf_counter()
    action(*args, **options)
    seconds = time.perf_counter() - start
    print(f"{name}: {seconds:.3f} s", flush=True)
    return seconds


def votes(points, classes):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(rng.integers(600, size=points), np.full(classes, 1 / classes))
    counts[:, 0] += 1000 - counts.sum(1)
    return counts


def scipy_bounds(counts):
    second, first = np.sort(counts, axis=1)[:, -2:].T
    return beta.ppf(5e-5, first, 1001 - first), beta.isf(5e-5, second + 1, 1000 - second)


def command(*args):
    subprocess.run(
        [Path(sys.executable).with_name("paper-repro"), *map(str, args)], check=True, stdout=subprocess.DEVNULL
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow", action="store_true", help="also time the figures and the smoke run")
    slow = parser.parse_args().slow
    timed("tradeoff, one split", tradeoff, TRAINING, additions=10, removals=20)
    timed(
        "tradeoff, a million steps", tradeoff, DPSGD(sampling_rate=1e-4, noise_multiplier=2, steps=10**6), additions=20
    )
    timed("certified_radius, one point", certified_radius, TRAINING, 0.99, 0.01)
    timed("certified_radius, one point near 2,000", certified_radius, LOUD, 0.99, 0.01)
    moved = compose(DPSGD(sampling_rate=0.004, noise_multiplier=2.5, steps=2000, input_sigma=0.2), NOISE)
    timed("certify, 10,000 points, with a trigger", certify, votes(10_000, 10), compose(TRAINING, NOISE), test_l2=0.1)
    timed("certify, 10,000 points, moved records", certify, votes(10_000, 10), moved, test_l2=0.1, train_l2=0.05)
    for points, classes in [(10_000, 10), (10_000, 1000), (100_000, 10), (1_000_000, 10)]:
        counts = votes(points, classes)
        timed(f"certify, {points:,} x {classes:,}, DPA", certify, counts, DPA(partitions=1000))
        timed(f"certify, {points:,} x {classes:,}, DP-SGD", certify, counts, TRAINING)
    ours = timed("confidence bounds, 1,000,000 points", probability_bounds, counts, 1e-3)
    peer = timed("the same by SciPy", scipy_bounds, counts)
    for radius in (20, 1000):
        timed(f"plan, radius {radius:,}", plan, dataset_size=60_000, radius=radius, test_l2=0.1)

    timed("paper-repro --help", command, "--help")
    with tempfile.TemporaryDirectory() as folder:
        for points in (100, 1_000_000):
            pd.DataFrame(counts[:points]).add_prefix("class ").to_csv(Path(folder, "votes.csv"), index=False)
            timed(
                f"paper-repro certify, {points:,} CSV rows",
                command,
                "certify",
                Path(folder, "votes.csv"),
                "--partitions",
                1000,
            )
        if slow:
            timed("paper-repro figures", command, "figures", "--out", folder)
            timed("paper-repro run --scale smoke", command, "run", "--scale", "smoke", "--out", folder)
    print(f"speedup: {peer / ours:.1f}")


if __name__ == "__main__":
    main()
