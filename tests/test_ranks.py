"""Rank features: what the sample may look like, and that it must be vouched for."""

import numpy as np
import pandas as pd
import pytest

from paper_repro import CertifiedClassifier, Neighbours
from paper_repro.data.reading import Reading
from paper_repro.data.records import as_inputs
from paper_repro.training.ranks import RankFeatures

RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=300)
X = pd.DataFrame(RNG.normal(size=(300, 2)), columns=["a", "b"]).assign(zip=np.where(Y, 90210, 10001))


def test_a_sample_that_nobody_vouches_for_gives_no_certificate():
    with pytest.warns(UserWarning, match="RankFeatures"):
        classifier = CertifiedClassifier(Neighbours(k=20), 2, features=RankFeatures(X)).fit(X, Y)
    with pytest.raises(ValueError, match="trusted=True"):
        classifier.certify(X[:2])


def test_columns_go_by_name_and_units_do_not_matter():
    expected = RankFeatures(X[:50])(X)
    for sample, x in ((X[:50].iloc[:, ::-1].assign(label=1), X), (X[:50].to_numpy(), X), (X[:50] * 8, X * 8)):
        assert np.array_equal(RankFeatures(sample)(x), expected)


@pytest.mark.parametrize("kind", ["category", "text", [10001, 90210]])
def test_the_sample_is_read_under_the_declared_types(kind):
    found = RankFeatures(X[["zip"]][:50])(as_inputs(X[["zip"]], Reading({"zip": kind})))
    assert found.shape == (300, 3) and np.array_equal(found[:, 2] > 0, Y == 1)


def test_dates_in_a_declared_format_are_ranked():
    days = pd.DataFrame({"day": ["31/01/2020", "01/02/2020", "15/01/2021"]})
    assert (np.diff(RankFeatures(days)(as_inputs(days, Reading({"day": "%d/%m/%Y"})))[:, 0]) > 0).all()


def test_a_resumed_fit_knows_features_that_have_been_used(here, tmp_path):
    classifier = CertifiedClassifier(Neighbours(k=20), 2, features=RankFeatures(X[:50]), trusted=True)
    assert classifier.fit(X, Y, folder=tmp_path).parts_ == classifier.fit(X, Y, folder=tmp_path).parts_


@pytest.mark.parametrize(
    ("sample", "x", "fault"),
    [
        (X[:1], X, "2 to 5,000 rows"),
        (["a", "b"], X, "a table or an array"),
        (X[["a"]], X, "lacks the column 'b'"),
        (np.eye(2), X, "has 2 columns"),
        (X, ["a text"], "these are texts"),
        (np.eye(2, 2001), np.eye(2, 2001), "at most 2,000"),
    ],
)
def test_what_is_refused(sample, x, fault):
    with pytest.raises(ValueError, match=fault):
        RankFeatures(sample)(x)
