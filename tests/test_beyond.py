"""Neighbours and nesting, attacked by brute force through the real classifier."""

from itertools import combinations, combinations_with_replacement, product

import numpy as np
import pytest
from scipy import sparse

from paper_repro import DPA, CertifiedClassifier, GaussianSmoothing, Neighbours, PatchMasking, compose, nest
from paper_repro.data.inputs import Arrays
from paper_repro.defences import neighbour_search
from paper_repro.defences.neighbours import window_radius
from paper_repro.defences.patches import masks
from paper_repro.training.directions import whole_vectors

RULES = [
    Neighbours(k=5),
    Neighbours(k=5, dissent=True),
    Neighbours(similarity=0.5),
    Neighbours(similarity=0.5, dissent=True),
]


def fitted(mechanism, x, y, classes=2, **options):
    return CertifiedClassifier(mechanism, classes, progress=False, workers=1, **options).fit(x, y)


def on_circle(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_no_attack_within_the_radius_changes_a_neighbours_vote(rule):
    angles, y = np.array([10, 10, 20, 30, 50, 55, 100, 170]), np.array([0, 0, 0, 0, 0, 1, 1, 1])
    queries = on_circle([0, 25, 90, 180])
    clean = fitted(rule, on_circle(angles), y).certify(queries)
    assert clean.radius.max() >= 2
    for budget in (1, 2):
        held = clean.radius >= budget
        for removals in range(budget + 1):
            additions = combinations_with_replacement(list(product((0, 25, 180), (0, 1))), budget - removals)
            for kept, added in product(combinations(range(8), 8 - removals), additions):
                x = on_circle([*angles[list(kept)], *(angle for angle, _ in added)])
                after = fitted(rule, x, [*y[list(kept)], *(label for _, label in added)]).certify(queries)
                assert (after.prediction == clean.prediction)[held].all()
                assert (after.radius >= 0)[held].all()


@pytest.mark.parametrize("dissent", [False, True])
def test_a_thresholds_radius_is_exact(digits, dissent):
    (x, y), rule = digits, Neighbours(similarity=0.85, dissent=dissent)
    votes = fitted(rule, x[1:], y[1:], 10).vote(x[:1])
    radius, rival = votes.certify().radius[0], votes.counts[0].argsort()[-2]
    for copies, left in ((radius, 0), (radius + 1, -1)):
        attacked = fitted(rule, np.vstack([x[1:], x[[0] * copies]]), np.append(y[1:], [rival] * copies), 10)
        assert attacked.certify(x[:1]).radius[0] == left
    assert radius > 50 and votes.certify(train_l2=1).radius[0] == radius // 2


@pytest.mark.parametrize("classes", [3, 64, 200])
def test_neighbours_agree_with_exact_integer_arithmetic_at_ties(classes):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-1, 2, (900, 4)).astype(float), rng.integers(classes, size=900)
    vectors = whole_vectors(Arrays(x)).astype(int)
    nearest = [y[np.lexsort((y, -(vectors @ vector)))[:40]] for vector in vectors[:30]]
    expected = [np.bincount(labels, minlength=classes) for labels in nearest]
    assert np.array_equal(fitted(Neighbours(k=40), x, y, classes).vote(x[:30]).counts, expected)


@pytest.mark.parametrize("guess", ["fair", "too high", "too low"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_many_blocks_and_any_guess_give_the_votes_of_a_full_sort(form, guess, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 4, (12_000, 12)) * (rng.random((12_000, 12)) < np.geomspace(0.9, 0.005, 12)).astype(float)
    y = (x[:, 0] + rng.integers(2, size=len(x))).astype(int)
    if guess != "fair":
        times, error = neighbour_search._ByUse.times, {"too high": 2**22, "too low": -(2**23)}[guess]
        monkeypatch.setattr(
            neighbour_search._ByUse, "times", lambda self, points: times(self, points) + error * (self.count < 1000)
        )
    vectors = whole_vectors(Arrays(x)).astype(int)
    nearest = np.array([y[np.lexsort((y, -(vectors @ vector)))[:600]] for vector in vectors[:150]])
    expected = np.array([np.bincount(labels[:300], minlength=5) for labels in nearest])
    votes = fitted(Neighbours(k=300), form(x), y, 5).vote(form(x[:150]))
    assert np.array_equal(votes.counts, expected)
    assert np.array_equal(votes.certify().radius, window_radius(nearest, expected.argmax(1), 300, np.zeros(5)))
    one_less = fitted(Neighbours(k=300), form(x[1:]), y[1:], 5).vote(form(x[:150])).counts
    assert np.abs(one_less - expected).sum(1).max() in (0, 2)


@pytest.mark.parametrize("bad", [np.zeros((0, 2)), np.zeros((2, 0)), np.ones(2), np.eye(2) * 1j], ids=str)
def test_sparse_input_that_is_no_real_matrix_is_refused(bad):
    classifier, bad = fitted(Neighbours(k=1), sparse.eye_array(2), [0, 1]), sparse.coo_array(bad)
    for call in (classifier.predict, lambda x: classifier.fit(x, [0] * x.shape[0])):
        with pytest.raises(ValueError, match="rows and columns of real numbers"):
            call(bad)


def test_similarities_are_exact_in_float32():
    vectors = whole_vectors(Arrays(np.random.default_rng(0).random((200, 3000)) + 5))
    assert np.array_equal(
        vectors.astype(np.float32) @ vectors.astype(np.float32).T, vectors.astype(int) @ vectors.astype(int).T
    )


@pytest.mark.parametrize("inner", [Neighbours(k=40), DPA(partitions=15)], ids=repr)
@pytest.mark.parametrize("size", [None, 11])
def test_no_patch_anywhere_changes_a_certified_prediction_even_with_poison(digits, inner, size):
    x, y = (array[digits[1] < 2] for array in digits)
    mechanism = nest(inner, PatchMasking(patch=2, grid=4))
    clean = fitted(mechanism, x[9:], y[9:], image_size=size).certify(x[:9], test_patch=2)
    point = clean.radius.idxmax()
    radius, label = clean.radius[point], clean.prediction[point]
    patched = np.repeat(x[point][None], 49, 0)
    for i, (top, left) in enumerate(product(range(7), repeat=2)):
        patched[i, :, top : top + 2, left : left + 2] = patched[i, :, top : top + 2, left : left + 2] < 0.5
    poison = patched[np.arange(radius) * 5 % 49]
    attacked = fitted(mechanism, np.vstack([x[9:], poison]), np.append(y[9:], [1 - label] * radius), image_size=size)
    assert radius >= 3 and set(attacked.predict(patched)) == {label}


@pytest.mark.parametrize(
    ("height", "width", "patch", "grid"), [(28, 28, 3, 9), (32, 32, 3, 4), (17, 40, 5, 6), (6, 9, 2, 12)]
)
def test_every_position_of_the_patch_lies_wholly_under_a_mask(height, width, patch, grid):
    windows = np.lib.stride_tricks.sliding_window_view(
        masks(height, width, patch, grid, np.arange(grid**2)), (patch, patch), (1, 2)
    )
    assert windows.all((3, 4)).any(0).all()


def test_predict_runs_both_rounds_of_masking():
    """A model that obeys one pixel. Most masks leave it showing, so a single round would follow the attacker."""
    x, y = np.full((40, 8, 8), 0.2), np.arange(40) % 2
    x[:, 0, 0] = y
    x[:, 7, 7] = np.linspace(0.2, 0.21, 40)
    masked = fitted(nest(DPA(partitions=3), PatchMasking(patch=1, grid=3, blur=0)), x, y)
    assert masked.certify(x[:1], test_patch=1).radius[0] == 1
    assert fitted(DPA(partitions=3), x, y).predict(x[1:2])[0] == 1 and masked.predict(x[1:2])[0] == 0
    assert masked.certify(x[1:2], test_patch=1).radius[0] == -1


def test_a_trigger_and_poison_within_a_nested_certificate_fail_and_a_little_more_succeeds():
    angles = np.linspace(-90, 90, 361)
    mechanism = nest(Neighbours(similarity=0.5), GaussianSmoothing(sigma=0.1))
    x, y, point = on_circle(angles), (angles > 0).astype(int), on_circle([-25])
    options = {"draws": 2000, "noisy_training": False, "seed": 0}
    radius = fitted(mechanism, x, y, **options).certify(point, test_l2=0.1).radius[0]
    triggered = point + 0.1 * on_circle([-25 + 96])
    for copies, expected in ((radius, 0), (int(1.15 * radius), 1)):
        attacked = fitted(mechanism, np.vstack([x, triggered[[0] * copies]]), np.append(y, [1] * copies), **options)
        assert attacked.predict(triggered)[0] == expected


def test_threats_that_are_not_covered_are_refused(digits):
    x, y, noise = digits[0][:50], digits[1][:50], GaussianSmoothing(sigma=0.1)
    masked, smoothed = nest(Neighbours(k=5), PatchMasking(patch=2, grid=2)), nest(Neighbours(k=5), noise)
    for mechanism, threat in [
        (Neighbours(k=5), {"test_l2": 0.1}),
        (DPA(partitions=5), {"test_patch": 1}),
        (compose(DPA(partitions=5), noise), {"test_patch": 1}),
        (smoothed, {"test_patch": 1}),
        (masked, {"test_patch": 3}),
        (masked, {"test_l2": 0.1}),
    ]:
        with pytest.raises(ValueError, match="trigger|test_patch"):
            fitted(mechanism, x, y, 10).certify(x[:1], **threat)
    for make in (
        lambda: compose(Neighbours(k=5), noise),
        lambda: nest(masked, noise),
        lambda: nest(noise, DPA(partitions=5)),
    ):
        with pytest.raises(ValueError, match="nest"):
            make()
