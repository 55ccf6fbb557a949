"""Scores, thresholds and regression: every certificate on a number, against attacks and by simulation."""

import shlex
from io import StringIO
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDRegressor
from sklearn.model_selection import cross_val_score
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier, XGBRegressor

from paper_repro import (
    DPA,
    DPSGD,
    Bagging,
    CertifiedClassifier,
    CertifiedRegressor,
    GaussianSmoothing,
    Neighbours,
    certified_scorer,
    compose,
    nest,
    plan,
)
from paper_repro.defences.medians import Median
from paper_repro.training.learners import Ballots

RNG, NINE, NOISE = np.random.default_rng(0), DPA(partitions=9), GaussianSmoothing(sigma=0.3)
X = RNG.normal(size=(900, 3))
PRICE = 2 * X[:, 0] + RNG.normal(0, 0.5, 900)
Y, CLASSES = np.where(PRICE > 1.5, "fraud", "ok"), ["ok", "fraud"]
PRIVATE = DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=40, batch_size=90)


@pytest.mark.parametrize("models", [4, 5])
def test_the_interval_holds_for_every_change_of_few_models(models):
    median = Median(DPA(partitions=models))

    def evidence(numbers):
        return median.aggregate(Ballots(-1 * np.isnan(numbers), numbers[..., None]), 0)

    clean = np.array([each for each in product([np.nan, 1, 2, 3, 4], repeat=models) if np.isfinite(each).sum() > 2])
    for radius in (0, 1, 2):
        (lower, upper), reached = median.interval(evidence(clean), radius, 0.001), []
        for chosen, values in product(combinations(range(models), radius), product([-9, np.nan, 9], repeat=radius)):
            (attacked := clean.copy())[:, list(chosen)] = values
            reached.append(median.of(evidence(attacked)))
        assert (lower <= np.min(reached, 0)).all() and (np.max(reached, 0) <= upper).all()
        whole = np.isfinite(clean).all(1)
        assert models == 4 or np.array_equal(upper[whole], np.max(reached, 0)[whole])


@pytest.mark.parametrize("sign", [-1, 1])
def test_an_aimed_attack_reaches_each_end_of_dpas_interval(sign):
    regressor, point = CertifiedRegressor(NINE, model=DummyRegressor()).fit(X, PRICE), X[:1]
    table = regressor.certify(point, radius=2)
    end, x, y = table["upper" if sign > 0 else "lower"][0], X, PRICE
    for _ in range(2):  # keep each absurd record that moves the median
        before = regressor.fit(x, y).predict(point)[0]
        tries = ((np.r_[x, X[i : i + 1]], np.r_[y, sign * 1e9]) for i in range(60))
        x, y = next(each for each in tries if regressor.fit(*each).predict(point)[0] != before)
    assert regressor.fit(x, y).predict(point)[0] == end != table.prediction[0]


def test_intervals_under_bagging_hold_as_often_as_stated():
    """Each model is the mean of its sample, whose attacked median we can sample precisely."""
    y, rng, median = np.arange(40.0), np.random.default_rng(1), Median(Bagging(rate=0.1))

    def means(y, shape):
        drawn = rng.random((*shape, len(y))) < 0.1
        return drawn @ y / drawn.sum(-1).clip(1)

    numbers = means(y, (400, 200))
    lower, upper = median.interval(median.aggregate(Ballots(0 * numbers, numbers[..., None]), 0), 3, 0.2)
    low, high = (np.median(means(np.r_[y, [absurd] * 3], (200_000,))) for absurd in (-1e9, 1e9))
    assert 0.01 < ((lower > low) | (upper < high)).mean() < 0.2


def test_under_noise_the_interval_covers_a_trigger_and_little_more():
    regressor = CertifiedRegressor(compose(NINE, NOISE), model=LinearRegression(), draws=400, noisy_training=False)
    table = regressor.fit(X, 2 * X[:, 0]).certify(np.zeros((5, 3)), radius=0, test_l2=0.2, seed=0)
    assert np.allclose(table.upper, 0.47, atol=0.06) and np.allclose(table.lower, -0.47, atol=0.06)
    assert (regressor.certify(np.zeros((5, 3)), radius=2, test_l2=0.2, seed=0).upper > table.upper + 0.1).all()


@pytest.mark.parametrize(
    "model",
    [None, SGDRegressor(), RandomForestRegressor(5), LGBMRegressor(min_child_samples=3, verbose=-1), XGBRegressor()],
)
def test_regressors_fit_keep_contributors_apart_and_are_saved(model, tmp_path):
    table, sender = pd.DataFrame(X).add_prefix("x"), np.arange(900) % 90
    regressor = CertifiedRegressor(NINE, model=model).fit(table, PRICE, groups=sender)
    before = regressor.certify(table, PRICE, radius=1)
    regressor.save(tmp_path)
    assert regressor.score(table, PRICE) > 0.85 and before.attrs["unit"] == "contributors"
    assert CertifiedRegressor.load(tmp_path).certify(table, PRICE, radius=1).equals(before)
    after = regressor.fit(table, np.where(sender == 0, 1e30, PRICE), groups=sender).predict(table)
    assert (before.lower <= after).all() and (after <= before.upper).all() and (after != before.prediction).any()
    with pytest.raises(ValueError, match="CertifiedRegressor.load"):
        CertifiedClassifier.load(tmp_path)


@pytest.mark.parametrize(
    "mechanism, model, y, cause",
    [
        (nest(NINE, NOISE), None, PRICE, "needs DPA or Bagging"),
        (Neighbours(k=3), None, PRICE, "needs DPA or Bagging"),
        (PRIVATE, None, PRICE, "regressor cannot be trained under DP-SGD"),
        (NINE, LogisticRegression(), PRICE, "scikit-learn regressor"),
        (NINE, None, Y, "where a number is needed"),
        (NINE, None, np.r_[PRICE[1:], np.nan], "row 899"),
    ],
)
def test_what_a_regression_refuses(mechanism, model, y, cause):
    with pytest.raises(ValueError, match=cause):
        CertifiedRegressor(mechanism, model=model).fit(X, y)


def test_scaled_targets_empty_partitions_and_sparse_rows():
    with pytest.warns(UserWarning, match="targets have mean 0"):
        regressor = CertifiedRegressor(NINE).fit(X, (PRICE - PRICE.mean()) / PRICE.std())
    with pytest.raises(ValueError, match="targets have mean 0"):
        regressor.certify(X, radius=1)
    with pytest.raises(ValueError, match="got no records"):
        regressor.fit(X, PRICE, groups=np.arange(900) % 3)
    wide = sparse.hstack([X, sparse.csr_matrix((900, 10**5))], "csr")
    assert regressor.fit(wide, PRICE).score(wide, PRICE) > 0.9


SPLIT = "a weight of two is one record in one partition, and two copies are in two"
WEIGHTS = {f"check_sample_weight_equivalence_on_{kind}_data": SPLIT for kind in ("dense", "sparse")}


@parametrize_with_checks([CertifiedRegressor(DPA(partitions=1))], expected_failed_checks=lambda _: WEIGHTS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "mechanism, options",
    [
        (NINE, {}),
        (NINE, {"model": LogisticRegression()}),
        (NINE, {"model": LinearSVC()}),
        (NINE, {"model": XGBClassifier(n_estimators=9)}),
        (DPA(partitions=3), {"model": lambda: torch.nn.Sequential(torch.nn.Linear(3, 200), torch.nn.Linear(200, 2))}),
        (DPA(partitions=10), {}),
        (Bagging(rate=0.1), {"models": 40}),
        (PRIVATE, {"models": 40}),
        (compose(NINE, NOISE), {"draws": 5, "seed": 1}),
    ],
)
def test_a_threshold_is_a_cut_on_the_median_score(mechanism, options):
    classifier = CertifiedClassifier(mechanism, CLASSES, **options).fit(X, Y)
    fraud = classifier.predict_proba(X)[:, list(classifier.classes_).index("fraud")]
    assert np.array_equal(classifier.predict(X) == "fraud", fraud > 0.5) and np.corrcoef(fraud, PRICE)[0, 1] > 0.6
    for threshold in np.quantile(fraud, [0.5, 0.85]) + 1e-7:
        assert np.array_equal(
            classifier.set_params(threshold=threshold).certify(X).prediction == "fraud", fraud > threshold
        )


def test_one_fit_certifies_every_threshold_and_remembers_the_last(tmp_path):
    clean, attacked = (
        CertifiedClassifier(NINE, CLASSES).fit(np.r_[X, -9 * np.abs(X[:n])], np.r_[Y, ["fraud"] * n]) for n in (0, 2)
    )
    flipped = []
    for threshold in (0.1, 0.3, 0.5, 0.8):
        table, after = clean.set_params(threshold=threshold).certify(X), attacked.set_params(threshold=threshold)
        flipped += table.radius[table.prediction != after.predict(X)].tolist()
    assert max(flipped) < 2 < table.radius.median()
    clean.save(tmp_path)
    assert CertifiedClassifier.load(tmp_path).certify(X).equals(table) and clean.vote(X).settings["threshold"] == 0.8
    assert np.array_equal((clean.classes_[clean.ballots(X)] == "fraud").sum(1), clean.vote(X).counts[:, 1])


def test_thresholds_under_nesting_and_where_there_is_no_score():
    nested = CertifiedClassifier(nest(NINE, NOISE), CLASSES, draws=50).fit(X, Y)
    low, high = ((nested.set_params(threshold=each).predict(X[:200]) == "fraud").mean() for each in (0.2, 0.8))
    assert low > high + 0.2
    with pytest.raises(ValueError, match="no scores"):
        CertifiedClassifier(Neighbours(k=9), CLASSES, threshold=0.2).fit(X, Y)
    with pytest.raises(ValueError, match="two classes"):
        CertifiedClassifier(NINE, [*CLASSES, "other"], threshold=0.2).fit(X, Y)


@pytest.mark.parametrize("classes", [CLASSES, CLASSES[::-1]])
def test_scikit_learn_ranks_and_calibrates_in_any_order_of_classes(classes):
    classifier = CertifiedClassifier(NINE, classes)
    assert cross_val_score(classifier, X, Y, scoring="roc_auc", cv=2).min() > 0.95
    calibrated = CalibratedClassifierCV(classifier, cv=2).fit(X, Y)
    assert abs(calibrated.predict_proba(X)[:, 0].mean() - (Y == "fraud").mean()) < 0.02 < 0.9 < calibrated.score(X, Y)


def test_the_balanced_scorer_gives_a_constant_one_half():
    constant = CertifiedClassifier(NINE, CLASSES, threshold=1).fit(X, Y)
    assert (certified_scorer(2, balanced=True)(constant, X, Y), certified_scorer(2)(constant, X, Y) > 0.7) == (
        0.5,
        True,
    )


def test_the_default_for_tables_finds_the_middle_class():
    table, y = pd.DataFrame(X), np.digitize(X[:, 0], [-0.45, 0.45])
    assert CertifiedClassifier(NINE, 3).fit(table, y).report(table, y).accuracy.min() > 0.85


def test_a_plan_from_a_sample_delivers_about_what_it_says():
    x = RNG.normal(size=(4300, 4))
    y = (np.abs(x[:, 0]) + RNG.normal(0, 0.2, 4300) > 1.5) * 1
    x[5, 1] = np.nan
    planned = plan(dataset_size=2000, radius=4, classes=2, sample=(x[:300], y[:300]))
    score = certified_scorer(4, balanced=True)(planned.dpa.fit(x[300:2300], y[300:2300]), x[2300:], y[2300:])
    assert score > 0.8 and abs(score - planned.table.certified[4]) < 0.06
    with pytest.raises(ValueError, match="remove the class 1"):
        plan(dataset_size=3500, radius=600, classes=2, sample=(x[:300], y[:300]))
    assert plan(dataset_size=3500, radius=600, classes=2).dpa.mechanism is None


def test_the_commands_fit_a_regression_from_a_file_as_a_spreadsheet_saves_it(cli, refused):
    table = pd.DataFrame({"area": X[:, 0].round(2), "price": (10_000 + 1000 * PRICE).round(2)})
    euros = [f"{each:,.2f} €".translate(str.maketrans(",.", ".,")) for each in table.price]
    table.assign(price=euros).to_csv("a.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    refused("--regression", "fit", "a.csv", "--label", "price", "--partitions", 9, "--out", "model")
    assert cli("fit", "a.csv", "--label", "price", "--partitions", 9, "--out", "model", "--regression")[0] == 0
    printed = pd.read_csv(StringIO(cli("predict", "model", "a.csv", "--label", "price", "--radius", 2)[1]))
    expected = CertifiedRegressor(NINE).fit(table[["area"]], table.price).certify(table, table.price, radius=2)
    assert np.allclose(printed, expected, atol=0.01)
    refused("--radius", "predict", "model", "a.csv")
    refused("CertifiedClassifier", "audit", "model", "a.csv", "--out", "a.html")


def test_the_plan_commands_flags_give_its_classifier(cli):
    table = pd.DataFrame(X).add_prefix("x").assign(label=Y)
    table[:200].to_csv("trusted.csv", index=False)
    table[200:].to_csv("a.csv", index=False)
    out = cli(*"plan --dataset-size 700 --radius 2 --classes ok,fraud --sample trusted.csv --plot a.png".split())[1]
    assert (
        cli("fit", "a.csv", "--classes", "ok,fraud", "--out", "m", *shlex.split(out.partition("For fit:")[2]))[0] == 0
    )
    option = plan(dataset_size=700, radius=2, classes=CLASSES, sample=(table.iloc[:200, :3], Y[:200])).dpa
    expected = option.fit(table.iloc[200:, :3], Y[200:])
    assert CertifiedClassifier.load("m").certify(table).equals(expected.certify(table))


def test_a_long_table_gets_the_intervals_of_its_rows_and_is_held_in_pieces(monkeypatch):
    regressor = CertifiedRegressor(DPA(partitions=257)).fit(np.tile(X, (3, 1)), np.tile(PRICE, 3))
    sizes, of = [], Median.of
    monkeypatch.setattr(Median, "of", lambda self, found: sizes.append(len(found.counts)) or of(self, found))
    short, long = (regressor.certify(np.tile(X, (n, 1)), np.tile(PRICE, n), radius=9) for n in (1, 10))
    np.testing.assert_allclose(long, np.tile(short, (10, 1)), rtol=1e-12)
    assert np.isfinite(long.upper).all() and sizes == [900, 8192, 808]
