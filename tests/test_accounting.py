"""The accountant against independent values, and at the edges of its range."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom, norm

from paper_repro import DPA, DPSGD, GaussianSmoothing, certified_radius, certify, compose, tradeoff
from paper_repro.theory import dpsgd_pairs, losses, radius
from paper_repro.theory.duality import pair_tradeoff
from paper_repro.theory.mechanisms import MAX_RADIUS

CIFAR = DPSGD(sampling_rate=128 / 50_000, noise_multiplier=3.0, steps=3125)
MNIST = DPSGD(sampling_rate=128 / 60_000, noise_multiplier=3.0, steps=3750)
NOISE = GaussianSmoothing(sigma=0.25)
ALPHAS = np.concatenate([[0, 1e-9, 1e-4], np.linspace(0.01, 0.99, 50), [1 - 1e-9, 1]])


def test_reference_tradeoffs():
    """The file's values come from inverting the characteristic function, with no loss grid."""
    table = pd.read_csv(Path(__file__).parent / "data" / "dpsgd_tradeoffs.csv")
    assert len(table) == 184
    for (q, sigma, steps, additions, removals, shift), rows in table.groupby(list(table.columns[:6])):
        mechanism = compose(DPSGD(sampling_rate=q, noise_multiplier=sigma, steps=steps), NOISE)
        gap = rows.beta - tradeoff(mechanism, additions=additions, removals=removals, test_l2=0.25 * shift)(rows.alpha)
        assert -1e-8 <= gap.min() and gap.max() <= 5e-4


@pytest.mark.parametrize(("training", "expected"), [(CIFAR, [47, 29, 7, 42]), (MNIST, [51, 32, 8, 46])])
def test_reference_radii(training, expected):
    plain = certified_radius(training, [0.99, 0.9, 0.6], [0.01, 0.05, 0.3])
    assert [*plain, certified_radius(compose(training, NOISE), 0.99, 0.01, test_l2=0.25)] == expected


def exact_step(q, sigma, additions, removals):
    """One step's true trade-off at threshold tests, as (alpha, beta)."""
    x = np.linspace(-additions - 6 * sigma, removals + 6 * sigma, 2000)[:, None]
    i, j = np.arange(removals + 1), np.arange(additions + 1)
    alpha = norm.cdf(x, i, sigma) @ binom.pmf(i, removals, q)
    return alpha.clip(0, 1), norm.sf(x, -j, sigma) @ binom.pmf(j, additions, q)


@pytest.mark.parametrize("q", [0.00256, 0.6, 1.0])
@pytest.mark.parametrize("sigma", [0.05, 0.3, 3.0, 500.0])
@pytest.mark.parametrize("split", [(1, 0), (0, 1), (3, 7), (60, 40)])
def test_one_step_is_sound_and_tight(q, sigma, split):
    alpha, beta = exact_step(q, sigma, *split)
    mechanism = DPSGD(sampling_rate=q, noise_multiplier=sigma, steps=1)
    gap = beta - tradeoff(mechanism, additions=split[0], removals=split[1])(alpha)
    assert gap[alpha > 1e-300].min(initial=0) > -1e-12 and gap[alpha > 1e-6].max() < 5e-4


@pytest.mark.parametrize("steps", [1, 10, 3000])
def test_almost_no_noise(steps):
    """Any sampled change is seen, so the curve is a known line."""
    q = 0.03 / steps
    f = tradeoff(DPSGD(sampling_rate=q, noise_multiplier=0.05, steps=steps), additions=3, removals=5)
    gap = (1 - q) ** (3 * steps) * np.maximum(1 - ALPHAS / (1 - q) ** (5 * steps), 0) - f(ALPHAS)
    assert gap.min() > -1e-12 and gap.max() < 5e-4


def test_full_batches_are_a_gaussian():
    mechanism = DPSGD(sampling_rate=1, noise_multiplier=200, steps=100)
    assert certified_radius(mechanism, 0.99, 0.01) == int(norm.ppf(0.99) * 200 / 10)


def test_the_profile_is_clean_against_poisoned():
    f = tradeoff(DPSGD(sampling_rate=0.6, noise_multiplier=0.2, steps=1), additions=1)
    assert f(1 - 0.9) == pytest.approx(0.360, abs=1e-3)


@pytest.mark.parametrize(("name", "value"), [("TAIL", 1e-2), ("GRID", 8), ("LOSS_CAP", 2.0), ("MAX_GRID", 64)])
def test_crude_approximations_still_err_safely(monkeypatch, name, value):
    """Exaggerate each shortcut until its error is plain to see. It must point down."""
    monkeypatch.setattr(losses, name, value)
    heads = np.arange(201)
    exact = pair_tradeoff(binom.pmf(heads, 200, 0.53), binom.pmf(heads, 200, 0.47))
    step = losses.regrid(losses.from_pair([0.53, 0.47], [0.47, 0.53]), 1 / 32)
    gap = exact(ALPHAS) - losses.power(step, 200).tradeoff()(ALPHAS)
    assert gap.min() >= 0 and gap.max() > 1e-3


def test_dropped_binomial_terms_are_not_handed_to_the_rest():
    counts, log_weight = dpsgd_pairs.binomial_terms(20, 0.1, least=0.05)
    np.testing.assert_allclose(np.exp(log_weight), binom.pmf(counts, 20, 0.1))


@pytest.mark.parametrize(
    ("q", "sigma", "steps", "changes"),
    [
        (0.01, 1e-6, 1000, 3),
        (0.5, 1e-3, 10**6, 5),
        (1e-9, 0.3, 10**6, 1000),
        (1e-4, 1e12, 10**6, 1),
        (0.5, 1e6, 100, 10**5),
    ],
)
def test_extreme_noise_stays_sound_and_small(q, sigma, steps, changes):
    tracemalloc.start()
    beta = tradeoff(DPSGD(sampling_rate=q, noise_multiplier=sigma, steps=steps), additions=changes)(ALPHAS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    mean_shift, spread = changes * q * steps**0.5, np.sqrt(sigma**2 + changes * q * (1 - q))
    summing_the_steps = norm.cdf((sigma * norm.isf(ALPHAS) - mean_shift) / spread)
    assert peak < 1e9 and np.all(beta <= np.minimum(1 - ALPHAS, summing_the_steps + 1e-4))
    if sigma > 1:
        assert np.all(beta[2:] >= summing_the_steps[2:] - 1e-3)


def test_a_split_in_the_middle_can_decide_the_radius():
    mechanism = DPSGD(sampling_rate=0.01, noise_multiplier=0.05, steps=1)
    p1, p2 = np.random.default_rng(0).uniform([0.4, 0], [1, 0.4], (200, 2)).T
    found = certified_radius(mechanism, p1, p2)
    for R in np.unique(found)[::12]:
        held = [
            np.all(
                [
                    radius.withstands(tradeoff(mechanism, additions=a, removals=size - a), p1, p2)
                    for a in range(size + 1)
                ],
                0,
            )
            for size in (R, R + 1)
        ]
        assert held[0][found == R].all() and not held[1][found == R].any()


def test_every_split_is_checked():
    from paper_repro.theory.mechanisms import Mechanism

    class WeakAgainstMixedAttacks(Mechanism):
        def bounds(self, threat):
            return [losses.gaussian_losses((threat.changes + 3 * min(threat.additions, threat.removals)) / 20)]

    assert certified_radius(WeakAgainstMixedAttacks(), 0.9, 0.1) == 10


def test_blocks_of_splits_lose_little_and_claim_nothing_extra(monkeypatch):
    monkeypatch.setattr(radius, "EXACT_UP_TO", 10)
    assert 47 * (1 - 2 / 10) <= certified_radius(CIFAR, 0.99, 0.01) <= 47


def test_a_replacement_counts_twice():
    assert certified_radius(DPA(partitions=100), 1, 0) == 49
    assert certified_radius(DPA(partitions=100), 1, 0, train_l2=0.1) == 24
    assert certified_radius(CIFAR, 0.99, 0.01, train_l2=0.1) == 24  # the split (24, 24) of 48 just holds


def test_optimistic_baselines_do_not_come_out_of_certify():
    from paper_repro.theory.baselines import BASELINES

    quiet = DPSGD(sampling_rate=0.01, noise_multiplier=0.2, steps=10)
    table = certify([[1000, 0]], quiet)
    assert table.radius[0] < BASELINES["Gaussian approximation"].radius(quiet, table.p1, table.p2)[0]


def test_radii_stop_at_the_limit():
    assert certified_radius(DPA(partitions=10**6), 1, 0) == MAX_RADIUS
    assert certified_radius(NOISE, [0.9, 0.6], [0.1, 0.4], test_l2=0.2).tolist() == [0, -1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: DPSGD(sampling_rate=0, noise_multiplier=1, steps=1),
        lambda: DPSGD(sampling_rate=0.1, noise_multiplier=float("nan"), steps=1),
        lambda: DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=10**9),
        lambda: DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=2.5),
        lambda: DPA(partitions=True),
        lambda: GaussianSmoothing(sigma=0),
        lambda: compose(),
        lambda: tradeoff(CIFAR, additions=10**9),
        lambda: tradeoff(CIFAR, removals=-1),
        lambda: certified_radius(CIFAR, np.nan, 0.1),
        lambda: certified_radius(CIFAR, 0.9, -0.1),
        lambda: certified_radius(CIFAR, 0.9, 0.1, test_l2=0.1),
        lambda: certify([[5, 5]], CIFAR, alpha=0),
        lambda: certify([[0.9, 0.1]], CIFAR),
        lambda: certify([[60, 50]], compose(DPA(partitions=100), NOISE)),
    ],
)
def test_bad_values_are_refused(call):
    with pytest.raises(ValueError):
        call()
