"""The routes that only large tables take give what the plain ones give, and one record still changes one model."""

import gc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline

from paper_repro import DPA, CertifiedClassifier
from paper_repro.data import inputs, messages
from paper_repro.data.inputs import digests
from paper_repro.data.records import as_inputs, as_records, with_origin
from paper_repro.data.tables import Table
from paper_repro.training import partitions
from paper_repro.training.learners import Group, Scored
from paper_repro.training.pairs import PairHead
from paper_repro.training.partitions import TableHead, least_squares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CELLS = np.array(["Lyon", "Zürich*", "x" * 70, None, 3, "2020-01-01"], object)


def table(size, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"a": rng.normal(size=size).round(1), "b": rng.choice(CELLS, size), "c": rng.random(size) < 0.5})
    return x, (x.a + rng.normal(size=size) > 0).to_numpy() * 1


def compile_from(monkeypatch, size):
    for module, name in ((messages, "SOME"), (messages, "MANY"), (inputs, "MANY")):
        monkeypatch.setattr(module, name, size)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[["b"]], lambda x: x[["a", "c"]].to_numpy(float)])
def test_the_compiled_hash_gives_every_record_the_same_identity(form, monkeypatch):
    (x, y), found = table(300), []
    x.loc[:99, "b"] = ["w" * size for size in range(1, 101)]  # so that some end just where the padding must
    for size in (10**9, 1):
        compile_from(monkeypatch, size)
        records = with_origin(as_records(form(x), y, 2), np.arange(300) % 7, 1 + np.arange(300) % 2)
        found.append(np.c_[records.identity, digests(records.x, exact=True)])
    assert np.array_equal(*found) and len(np.unique(found[0][:, :4], axis=0)) == 300


@pytest.mark.parametrize("model", [None, TableHead(), PairHead()], ids=["default", "linear", "pairs"])
@pytest.mark.parametrize("cell", ["Oslo", "y" * 1200], ids=["short", "too long for a lane"])
def test_a_record_that_changes_how_the_rest_are_hashed_changes_one_model(model, cell, monkeypatch):
    x, y = table(7001)
    x.loc[0, "b"] = cell
    compile_from(monkeypatch, 7001 if len(cell) < 10 else 1)
    before, after = (
        [each.weight for each in fitted.ensemble_.groups[0].models]
        for fitted in (CertifiedClassifier(DPA(partitions=3), 2, model=model).fit(x[i:], y[i:]) for i in (1, 0))
    )
    assert sum(not np.array_equal(*pair) for pair in zip(before, after)) == 1


def test_digests_that_differ_only_in_their_last_bits_are_still_sorted():
    rng = np.random.default_rng(0)
    records = as_records(rng.random((500, 1)), np.zeros(500, int), 2)
    vars(records)["_digests"] = alike = rng.integers(3, size=(500, 4)).astype("<u8") << np.uint64([0, 0, 63, 8])
    exact = np.array(list(records.x.contents(exact=True)), "S8")
    assert np.array_equal(records.order, np.lexsort((exact, *alike.T)))


def test_a_fit_in_blocks_is_the_ridge_fit():
    rng = np.random.default_rng(0)
    x, share = rng.normal(3, size=(5000, 6)), rng.dirichlet(np.ones(5000))
    targets = (noisy := x[:, :2] + rng.normal(size=(5000, 2))) - share @ noisy
    penalty = 500 * np.cov(x.T, aweights=share, ddof=0).trace() / 5000
    plain, (weight, bias) = Ridge(penalty).fit(x, targets, share), least_squares(x, targets, share, 500)
    assert np.allclose(weight, plain.coef_, atol=1e-6) and np.allclose(bias, plain.intercept_, atol=1e-5)


@pytest.mark.parametrize("model", [None, TableHead(), TableHead(ridge=1e-9)], ids=["default", "linear", "no penalty"])
@pytest.mark.parametrize("columns", ["a", "b", "k", "abck", ["many", "a", "b"], ["b", "many"]], ids=str)
def test_a_fit_from_sums_is_the_fit_from_the_matrix(model, columns, monkeypatch):
    """The column `k` is one word throughout, and `many` has more words than a dense matrix takes."""
    (x, y), found = table(9000), []
    x = x.assign(k="same", many=[f"w{i % 700}" for i in range(9000)])[list(columns)]
    for size in (10**9, 1):
        monkeypatch.setattr(partitions, "LONG", size)
        fitted = CertifiedClassifier(DPA(partitions=1), 3, model=model).fit(x, y, sample_weight=1 + np.arange(9000) % 3)
        found.append(fitted.ensemble_.groups[0].models[0].outputs(fitted._points(x).x))
    assert np.allclose(*found, atol=2e-4) and np.isfinite(found[1][:, :2]).all()


@pytest.mark.parametrize("words", [125, 126, 127, 128, 129, 300])
def test_a_records_digest_does_not_depend_on_how_many_words_there_are(words):
    x = pd.DataFrame({"a": [f"w{i}" for i in range(words - 1)], "b": "same"})
    assert np.array_equal(digests(as_inputs(x))[-1], digests(as_inputs(x[-1:]))[0])


def test_partitions_are_remainders_however_many_records_there_are():
    hashes = np.random.default_rng(0).integers(2**64, size=150_000, dtype=np.uint64)
    for model, members in zip(range(290, 300), DPA(partitions=300).members(hashes, range(290, 300), [])):
        assert np.array_equal(members, np.flatnonzero(hashes % np.uint64(300) == model))


@pytest.mark.parametrize("model", [None, PairHead()], ids=["default", "pairs"])
def test_stacked_scores_are_each_models_own(model):
    """With 40 partitions of 150 records, some models are constants, which stand between the stacked ones."""
    (x, y), (test, _) = table(150), table(50, 1)
    fitted = CertifiedClassifier(DPA(partitions=40), 2, model=model).fit(x, y)
    (group,), points = fitted.ensemble_.groups, fitted._points(test).x
    assert 0 < sum(each.learnt for each in group.models) < 40
    together = Group(group.indices, [Scored(each, 0.4) for each in group.models]).ballots(points)
    alone = np.array([each.values(points) for each in group.models]).T
    assert np.array_equal(together.numbers[..., 0], alone) and np.array_equal(together.classes, alone > 0.4)


def test_heads_that_keep_only_their_own_columns_vote_like_dense_ones(tmp_path):
    """One partition is wide enough to be dense, and one has a gap, which makes it a table's head."""
    x, y = sparse.random(400, 900, 0.004, "lil", random_state=0), np.arange(400) % 2
    x[0, :500], x[1, 3] = 0.1, np.nan
    fitted = CertifiedClassifier(DPA(partitions=20), 3).fit(x.tocsr(), y)
    kinds = [type(model).__name__ for model in fitted.ensemble_.groups[0].models]
    assert set(kinds) == {"SparseLinear", "Linear", "TableModel"}
    dense, test = CertifiedClassifier(DPA(partitions=1), 3), x.tocsr()[2:]
    alone = CertifiedClassifier(DPA(partitions=1), 3).fit(test[:40], y[:40]).ensemble_.groups[0].models[0]
    expected = dense.fit(test[:40].toarray(), y[:40]).ensemble_.groups[0].models[0]._outputs(as_inputs(test))
    assert np.allclose(alone.outputs(as_inputs(test)), expected, atol=1e-4)
    each = np.array([model.ballots(as_inputs(test)).classes for model in fitted.ensemble_.groups[0].models]).T
    fitted.save(tmp_path)
    assert np.array_equal(CertifiedClassifier.load(tmp_path).ballots(test.toarray()), each)
    assert CertifiedClassifier(DPA(partitions=1), 2).fit(0 * test, y[2:]).ballots(test).min() == 0


@pytest.mark.parametrize("model", [None, TableHead(), PairHead()], ids=["default", "linear", "pairs"])
def test_no_partitions_rows_wait_for_the_garbage_collector(model):
    def tables():
        return sum(type(item) is Table for item in gc.get_objects())

    gc.collect(), gc.disable()
    try:
        before, fitted = tables(), CertifiedClassifier(DPA(partitions=20), 2, model=model).fit(*table(400))
        assert tables() - before < 5 and len(fitted.ensemble_.groups[0].models) == 20
    finally:
        gc.enable()


def test_each_part_of_each_partitions_pipeline_has_its_own_seed():
    pipeline, (x, y) = make_pipeline(RBFSampler(n_components=3), RidgeClassifier()), table(200)

    def seeds():
        (group,) = CertifiedClassifier(DPA(partitions=3), 2, model=pipeline).fit(x[["a"]], y).ensemble_.groups
        return [step.random_state for each in group.models for step in each.model]

    assert len(set(found := seeds()) - {None}) == 6 and seeds() == found and pipeline[0].random_state is None


class Hoarder(ClassifierMixin, BaseEstimator):
    """It counts its records in a closure, which a deep copy shares with its original."""

    def __init__(self):
        seen = []
        self.count = lambda more: seen.extend(more) or len(seen)

    def fit(self, x, y):
        self.total_ = self.count(y)
        return self

    def predict(self, x):
        return np.full(len(x), self.total_ % 2)


def test_models_are_not_copied_from_one_prototype_that_they_could_share(here):
    x, y = np.arange(201.0)[:, None], np.arange(201) % 2
    fitted = CertifiedClassifier(DPA(partitions=8), 2, model=Hoarder()).fit(x, y)
    assert sum(each.model.total_ for each in fitted.ensemble_.groups[0].models) == 201
