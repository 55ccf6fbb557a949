"""Time certifying 10,000 points with radii up to 60, from cold, beside dp-accounting on one split at R = 50."""

import argparse
import time

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import binom, norm

from paper_repro import DPSGD, certified_radius
from paper_repro.theory.dpsgd_pairs import training_losses

CIFAR = DPSGD(sampling_rate=128 / 50_000, noise_multiplier=3.0, steps=3125)


def ours(points, radius):
    """Points are spread over all radii and a little beyond, so that every split of every radius is needed."""
    per_record = CIFAR.sampling_rate * CIFAR.steps**0.5 / CIFAR.noise_multiplier
    p1 = norm.cdf(np.random.default_rng(0).uniform(0, 1.03 * (radius + 1), points) * per_record)
    training_losses.cache_clear()
    start = time.perf_counter()
    radii = certified_radius(CIFAR, p1, 1 - p1)
    seconds = time.perf_counter() - start
    assert set(range(radius + 1)) <= set(radii)
    return seconds


def peer(radius):
    """Its default grid, and only the binomial terms that matter. It has no two-sided mixture, so this is one-sided."""
    counts = np.arange(radius + 1)
    weights = binom.pmf(counts, radius, CIFAR.sampling_rate)
    kept = weights > 1e-17
    start = time.perf_counter()
    step = pld.from_mixture_gaussian_mechanism(
        CIFAR.noise_multiplier, counts[kept], weights[kept] / weights[kept].sum()
    )
    step.self_compose(CIFAR.steps).get_delta_for_epsilon(1.0)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=10_000)
    parser.add_argument("--radius", type=int, default=60)
    args = parser.parse_args()
    theirs, seconds = peer(50), ours(args.points, args.radius)
    print(f"dp-accounting, 1 split: {theirs:.2f} s")
    print(f"paper_repro, {args.points:,} points and {args.radius * (args.radius + 3) // 2:,} splits: {seconds:.2f} s")
    print(f"speedup: {theirs / seconds:.1f}")


if __name__ == "__main__":
    main()
