"""Time certifying points whose radii fill a range, from cold, beside dp-accounting on one split at R = 50."""

import argparse
import time
from dataclasses import replace

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import binom, norm

from paper_repro import DPSGD, GaussianSmoothing, certified_radius, compose
from paper_repro.theory import accounting, chains, dpsgd_pairs, losses
from paper_repro.theory.duality import profile_from_tradeoff
from paper_repro.theory.mechanisms import Threat

CIFAR = DPSGD(sampling_rate=128 / 50_000, noise_multiplier=3.0, steps=3125)
JOBS = [(10_000, 60, 3.0), (1_000, 500, 30.0), (1_000, 2_000, 120.0)]  # points, largest radius, noise multiplier
DEFAULT_GRID, MATCHED_GRID = 1e-4, 2e-3  # on the second, the peer's error in delta is as large as ours


def forget():
    for module in (accounting, chains, dpsgd_pairs, losses):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def ours(points, radius, noise, trigger, clock):
    """Points are spread evenly over all radii and a little beyond. The trigger is in units of the test noise."""
    training = replace(CIFAR, noise_multiplier=noise)
    mechanism = compose(training, GaussianSmoothing(sigma=1.0)) if trigger else training
    per_record = training.sampling_rate * training.steps**0.5 * np.expm1(noise**-2) ** 0.5
    p1 = norm.cdf(np.hypot(trigger, np.linspace(0.5, 1.02 * (radius + 1), points) * per_record))
    forget()
    start = clock()
    radii = certified_radius(mechanism, p1, 1 - p1, test_l2=trigger)
    seconds = clock() - start
    assert radii.min() <= 0 and radii.max() >= radius
    return seconds


def peer(radius, grid, clock):
    """Only the binomial terms that matter. It has no two-sided mixture, so this is one-sided. Also gives delta(1)."""
    counts = np.arange(radius + 1)
    weights = binom.pmf(counts, radius, CIFAR.sampling_rate)
    kept = weights > 1e-12
    start = clock()
    step = pld.from_mixture_gaussian_mechanism(
        CIFAR.noise_multiplier, counts[kept], weights[kept] / weights[kept].sum(), value_discretization_interval=grid
    )
    delta = step.self_compose(CIFAR.steps).get_delta_for_epsilon(1.0)
    return clock() - start, delta


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="report the fastest of this many runs")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu else time.perf_counter

    slow, reference = peer(50, DEFAULT_GRID, clock)
    theirs, delta = min(peer(50, MATCHED_GRID, clock) for _ in range(args.repeats))
    own = profile_from_tradeoff(CIFAR.bounds(Threat(removals=50))[0].tradeoff(), 1.0)
    print(f"dp-accounting, 1 split, default grid: {slow:.2f} s")
    print(f"dp-accounting, 1 split, grid {MATCHED_GRID:g}: {theirs:.2f} s")
    print(f"delta(1) above the default grid's: {delta - reference:.1e}; ours {own - reference:.1e}")
    for points, radius, noise in JOBS:
        for trigger in (0.0, 1.0):
            seconds = min(ours(points, radius, noise, trigger, clock) for _ in range(args.repeats))
            job = f"{points:,} points up to radius {radius:,}" + (", with a trigger" if trigger else "")
            print(f"paper_repro, {job}: {seconds:.2f} s, or {seconds / theirs:.2f} of those splits")


if __name__ == "__main__":
    main()
