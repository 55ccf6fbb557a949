"""Simulations of the stated confidence. They vote through the real ensemble, with models whose odds are known."""

import numpy as np
import pytest
from scipy.stats import norm

from paper_repro import DPA, DPSGD, GaussianSmoothing, certified_radius, certify, compose
from paper_repro.training.data import make_data
from paper_repro.training.ensembles import Ensemble
from paper_repro.training.tasks import PartitionLearner, PrivateLearner

ALPHA, POINTS, NOISE = 0.1, 4000, GaussianSmoothing(sigma=1.0)
DATA = make_data((np.arange(4000.0)[:, None], np.arange(4000) % 2), np.zeros((POINTS, 1)), 2)


def threshold_model(rng):
    """Class 0 below a threshold. Thresholds differ between models and test points, so each point is a fresh trial."""
    thresholds = rng.normal(2, 2, POINTS)
    return thresholds, lambda x: (x[:, 0] > thresholds).astype(int)


def check(ensemble, truth):
    counts = sum(ensemble.vote(group) for group in ensemble.groups())[0]
    table = certify(counts, ensemble.mechanism, test_l2=0.1, alpha=ALPHA)
    top = np.where(table.prediction == 0, truth, 1 - truth)
    missed = (table.p1 > top) | (table.p2 < 1 - top)
    assert missed.mean() <= ALPHA / 2
    assert (table.radius > certified_radius(ensemble.mechanism, top, 1 - top, test_l2=0.1)).mean() <= missed.mean()
    assert (table.radius > 0).mean() > 0.5
    return counts


def test_dpsgd_with_noise():
    class Thresholds(PrivateLearner):
        def train(self, tasks, mechanism, stops):
            yield [threshold_model(task.rng)[1] for task in tasks]

    mechanism = compose(DPSGD(sampling_rate=0.01, noise_multiplier=3, steps=100), NOISE)
    counts = check(Ensemble(DATA, mechanism, Thresholds(), models=100), norm.cdf(2 / np.sqrt(5)))
    assert set(counts.sum(1)) == {100}


def test_dpa_with_noise():
    drawn = []

    class Thresholds(PartitionLearner):
        def train(self, task):
            thresholds, predict = threshold_model(task.rng)
            drawn.append(thresholds)
            return predict

    ensemble = Ensemble(DATA, compose(DPA(partitions=40), NOISE), Thresholds(), draws=5)
    for group in ensemble.groups():
        next(ensemble.train(group))
    assert set(check(ensemble, norm.cdf(drawn).mean(0)).sum(1)) == {200}


def test_no_two_votes_share_a_noise_draw():
    seen = []

    class Watch(PartitionLearner):
        def train(self, task):
            return lambda x: (seen.append(x[:3, 0]), np.zeros(len(x), int))[1]

    ensemble = Ensemble(DATA, compose(DPA(partitions=6), NOISE), Watch(), draws=4)
    for group in ensemble.groups():
        ensemble.vote(group)
    assert len(np.unique(seen)) == 6 * 4 * 3


@pytest.mark.parametrize("classes", [2, 10])
def test_choosing_the_top_class_is_paid_for(classes):
    """With equal classes, any certificate at all is false."""
    counts = np.random.default_rng(0).multinomial(200, np.full(classes, 1 / classes), size=20_000)
    table = certify(counts, NOISE, alpha=ALPHA)
    assert ((table.p1 > 1 / classes) | (table.p2 < 1 / classes)).mean() <= ALPHA
    assert certify([[200] + [0] * (classes - 1)], NOISE, alpha=ALPHA).p1[0] == pytest.approx(
        (ALPHA / 2 / classes) ** (1 / 200)
    )


def test_plain_dpa_votes_are_exact():
    assert certify([[70, 20, 10]], DPA(partitions=100)).iloc[0].tolist() == [0, 0.7, 0.2, 24]
