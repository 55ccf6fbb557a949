"""The fitted classifier: scikit-learn's protocol, data as people have it, seeds, and the commands."""

import subprocess
import sys
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score

from paper_repro import (
    DPA,
    DPSGD,
    CertifiedClassifier,
    GaussianSmoothing,
    certified_scorer,
    compose,
    train_and_vote,
)
from paper_repro.data import photos
from paper_repro.training.partitions import RidgeHead

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Y = (X[:, 0] > 0).astype(int)
PRIVATE = DPSGD(sampling_rate=0.1, noise_multiplier=2, steps=20)
SMOOTHED = compose(DPA(partitions=5), GaussianSmoothing(sigma=1))


def test_scikit_learn_can_clone_score_and_search_it():
    fitted_elsewhere = PCA(4).fit(RNG.normal(size=(50, 4)))
    classifier = CertifiedClassifier(
        DPA(partitions=5), 2, model=LogisticRegression(), features=fitted_elsewhere, trusted=True
    )
    copy = clone(classifier.fit(X[:60], Y[:60]))
    assert is_classifier(copy) and copy.model is not classifier.model
    with pytest.raises(NotFittedError):
        copy.predict(X)
    assert cross_val_score(copy, X[:100], Y[:100], cv=2).min() > 0.7
    grid = {"model__C": [1e-6, 1.0], "mechanism": [DPA(partitions=3), DPA(partitions=9)]}
    search = GridSearchCV(copy.set_params(features=None), grid, scoring=certified_scorer(2), cv=2).fit(X, Y)
    assert search.best_params_ == {"model__C": 1.0, "mechanism": DPA(partitions=9)}
    assert classifier.model.get_params() == LogisticRegression().get_params()


@pytest.mark.parametrize("mechanism", [DPA(partitions=5), SMOOTHED, compose(PRIVATE, GaussianSmoothing(sigma=1))])
def test_it_gives_the_votes_of_train_and_vote(mechanism):
    options = {"mechanism": mechanism, "classes": 2, "seed": 5, "models": 20 if mechanism.noises else None}
    kept = CertifiedClassifier(**options).fit(X, Y).vote(X, Y)
    assert np.array_equal(kept.counts, train_and_vote((X, Y), (X, Y), **options).counts)


def test_seeds_are_fresh_and_recorded_wherever_a_certificate_is_probable():
    first, second = (CertifiedClassifier(PRIVATE, 2, models=16).fit(X, Y) for _ in range(2))
    assert first.seed_ != second.seed_ and not np.array_equal(first.vote(X).counts, second.vote(X).counts)
    again = CertifiedClassifier(PRIVATE, 2, models=16, seed=first.vote(X).settings["seed"]).fit(X, Y)
    assert np.array_equal(again.vote(X).counts, first.vote(X).counts)

    one, two = (train_and_vote((X, Y), X, classes=2, mechanism=SMOOTHED) for _ in range(2))
    replay = train_and_vote((X, Y), X, classes=2, mechanism=SMOOTHED, seed=one.settings["seed"])
    assert np.array_equal(replay.counts, one.counts) and not np.array_equal(one.counts, two.counts)


def test_test_noise_is_fresh_for_each_query():
    classifier = CertifiedClassifier(SMOOTHED, 2).fit(X, Y)
    first, second = classifier.vote(X), classifier.vote(X)
    assert not np.array_equal(first.counts, second.counts)
    assert np.array_equal(classifier.vote(X, seed=first.settings["query_seed"]).counts, first.counts)


def test_an_interrupted_fit_resumes_and_a_changed_one_starts_anew(tmp_path, monkeypatch):
    from paper_repro.training.heads import LinearHead

    trained, real = [], LinearHead.train

    def counted(self, task):
        trained.extend([task.index] * (task.index % 8 == 0))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return real(self, task)

    monkeypatch.setattr(LinearHead, "train", counted)
    classifier = CertifiedClassifier(PRIVATE, 2, models=32, workers=1)
    with pytest.raises(KeyboardInterrupt):
        classifier.fit(X, Y, folder=tmp_path)
    resumed = clone(classifier).fit(X[::-1], Y[::-1], folder=tmp_path)
    assert trained == [0, 8, 16, 16, 24]
    straight = clone(classifier).set_params(seed=resumed.seed_).fit(X, Y)
    assert np.array_equal(straight.vote(X).counts, resumed.vote(X).counts)
    assert classifier.fit(X + 1e-12, Y, folder=tmp_path).seed_ != resumed.seed_


def test_shards_meet_in_a_folder_and_other_models_do_not(tmp_path):
    def shard(index, C=1.0):
        classifier = CertifiedClassifier(DPA(partitions=20), 2, model=LogisticRegression(C=C))
        return classifier.fit(X, Y, folder=tmp_path, shard=(index, 2))

    for unfinished in (shard(0), shard(1, C=2.0)):
        with pytest.raises(NotFittedError, match="shards"):
            unfinished.predict(X)
    assert set(shard(1).vote(X).counts.sum(1)) == {20}


@pytest.mark.parametrize(
    ("names", "classes"),
    [([1, 2], [1, 2]), ([1, 2], 3), ([0, 1], [1, 0]), (["a", "b"], ["b", "a"]), ([True, False], 2)],
)
def test_estimators_get_the_users_labels(names, classes):
    y, model = RNG.choice(names, 300), LogisticRegression(class_weight={names[0]: 30, names[1]: 1})
    classifier = CertifiedClassifier(DPA(partitions=3), classes, model=model).fit(X, y)
    assert set(classifier.predict(X).tolist()) == {names[0]}
    assert classifier.certify(X, y).correct.mean() == classifier.score(X, y) == np.mean(y == names[0])


class Spy(ClassifierMixin, BaseEstimator):
    seen = []

    def fit(self, x, y):
        Spy.seen.append(x)
        self.label_ = y[0]
        return self

    def predict(self, x):
        return np.full(x.shape[0] if hasattr(x, "shape") else len(x), self.label_)


def test_tables_texts_and_sparse_rows_reach_the_estimator_by_their_values(here):
    def seen(x, **options):
        CertifiedClassifier(DPA(partitions=1), 2, model=Spy(), **options).fit(x, Y[:6] * 0 + [0, 1] * 3).predict(x)
        return Spy.seen[-1]

    frame = pd.DataFrame(
        {
            "row": range(6),
            "price": [1.5, np.nan, 1.7e9 + 0.25, 0, -2, 3],
            "name": ["=a", "007", None, "é", "", "NA"],
            "kind": pd.Categorical(list("xyxyzz"), pd.Index(list("xyz"), object)),
            "size": pd.Categorical(list("SMLSML"), pd.Index(list("SML"), object), ordered=True),
            "count": pd.array([1, None, 3, 4, 5, 6], "Int64"),
            "sold": [True, False] * 3,
            "day": pd.date_range("2020-01-01", periods=6),
        }
    )
    found = seen(frame, columns={"name": "text", "size": list("SML")}).sort_values("row", ignore_index=True)
    expected = frame.astype({"row": float, "count": float, "sold": float, "day": "datetime64[us]"})
    pd.testing.assert_frame_equal(found, expected.assign(name=["=a", "7", np.nan, "é", np.nan, "NA"]))
    assert sorted(seen(list("fedcba"))) == list("abcdef") == sorted(seen(pd.Series(list("fedcba"))))
    assert sparse.issparse(rows := seen(sparse.eye(6, format="coo"))) and rows.sum() == 6
    assert np.isnan(seen(np.full((6, 2), np.nan))).all()


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    classifier = CertifiedClassifier(DPA(partitions=5), 2).fit(frame, Y)
    assert np.array_equal(classifier.predict(frame[list("dcba")].assign(extra=1)), classifier.predict(frame))
    assert classifier.certify(frame[7:9], Y[7:9]).index.tolist() == [7, 8]
    with pytest.raises(ValueError, match="'a' is missing"):
        classifier.predict(frame[list("bcd")])


def test_the_report_shows_a_constant_classifier():
    y = np.arange(300) < 9
    report = CertifiedClassifier(DPA(partitions=150), [False, True]).fit(X, y).report(X, y, [0, 10])
    assert report.loc["all", "radius 10"] > 0.9 and report.iloc[2].tolist() == [9, 0, 0, 0, 0]


def test_a_new_defence_needs_only_its_own_class():
    from paper_repro.theory.losses import REVEALED

    @dataclass(frozen=True, kw_only=True)
    class Leaky(DPA):
        def bounds(self, threat):
            return [REVEALED] if threat.changes else super().bounds(threat)

    assert CertifiedClassifier(Leaky(partitions=50), 2).fit(X, Y).certify(X).radius.max() == 0


@pytest.mark.parametrize(
    ("options", "data", "cause"),
    [
        ({"classes": None}, (X, Y), "must not be read off"),
        ({}, (X, Y + 1), "label 2 is not among"),
        ({}, (X, Y[1:]), "300 inputs"),
        ({}, (X, None), "needs labels"),
        ({}, (X * np.nan, Y), "NaN"),
        ({}, (["a", None], [0, 1]), "among texts"),
        ({}, (["a", "b"], [0, 1]), "texts need features"),
        ({}, ([np.zeros((4, 4)), np.zeros((5, 5))], [0, 1]), "image_size"),
        ({"models": 7}, (X, Y), "no effect"),
        ({"image_size": 7}, (X, Y), "is for images"),
        ({"model": "svm"}, (X, Y), "model must be"),
        ({"features": "resnet18"}, (X, Y), "features must be"),
        ({"mechanism": GaussianSmoothing(sigma=1)}, (X, Y), "exactly one"),
        ({"mechanism": PRIVATE, "model": RidgeHead()}, (X, Y), "cannot be trained under"),
        ({"mechanism": SMOOTHED}, (pd.DataFrame({"a": ["x", "y"]}), [0, 1]), "'a' holds text"),
    ],
)
def test_bad_input_names_its_cause(options, data, cause):
    with pytest.raises(ValueError, match=cause):
        CertifiedClassifier(**{"mechanism": DPA(partitions=2), "classes": 2, **options}).fit(*data)


@pytest.fixture
def folder(tmp_path):
    """Dark and light photos of many sizes, some grey."""
    for i in range(40):
        (place := tmp_path / "photos" / ("dark", "light")[i % 2]).mkdir(parents=True, exist_ok=True)
        pixels = RNG.integers(0, 100, (20 + i, 50 - i, 3), np.uint8) + np.uint8(150 * (i % 2))
        Image.fromarray(pixels).convert("L" if i % 3 else "RGB").save(place / f"{i:02}.{'png' if i % 5 else 'jpg'}")
    return tmp_path / "photos"


@pytest.mark.parametrize("mechanism", [DPA(partitions=3), compose(DPA(partitions=3), GaussianSmoothing(sigma=0.1))])
def test_a_folder_is_never_held_in_memory(folder, monkeypatch, mechanism):
    import weakref

    held, most, real = [], [], photos.read_photo

    def watched(*source):
        held.append(weakref.ref(photo := real(*source).copy()))
        most.append(sum(photo() is not None for photo in held))
        return photo

    monkeypatch.setattr(photos, "read_photo", watched)
    classifier = CertifiedClassifier(mechanism, ["dark", "light"], draws=20 if mechanism.noises else None).fit(folder)
    assert classifier.certify(folder).correct.all() and max(most) <= 4


def predicted(cli, *args):
    status, out, _ = cli("predict", "model", *args)
    assert status == 0
    return pd.read_csv(StringIO(out))


def test_fit_and_predict_on_a_folder(cli, refused, folder):
    refused("--classes 'dark,light'", "fit", folder, "--partitions", 3, "--out", "model")
    assert cli("fit", folder, "--classes", "dark,light", "--partitions", 3, "--out", "model")[0] == 0
    assert sorted(path.name[:7] for path in Path("model").iterdir()) == ["model.j", "weights"]
    refused("already holds a model", "fit", folder, "--classes", "dark,light", "--partitions", 3, "--out", "model")
    table = predicted(cli, folder / "light")
    assert set(table.prediction) == {"light"} and table.file[0].endswith("01.png") and table.radius.max() == 1
    assert predicted(cli, folder).correct.all() and len(predicted(cli, folder / "dark" / "00.jpg")) == 1
    (folder / "dark" / "00.jpg").write_bytes((folder / "dark" / "00.jpg").read_bytes()[:700])
    refused("00.jpg", "predict", "model", folder)


@pytest.mark.parametrize(
    "style", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}, {"sep": "\t", "index": True}]
)
def test_fit_and_predict_on_a_table(cli, refused, style):
    wine = load_wine(as_frame=True).frame.round(2).assign(cellar=lambda frame: np.where(frame.hue > 1, "east", None))
    wine.assign(bottle=[f"{i:03}" for i in wine.index]).to_csv("wine.csv", **{"index": False, **style})
    columns = ["--label", "Target", "--id", "bottle"]
    assert cli("fit", "wine.csv", *columns, "--classes", 3, "--partitions", 9, "--out", "model")[0] == 0
    expected = CertifiedClassifier(DPA(partitions=9), 3).fit(wine.drop(columns="target"), wine.target).certify(wine)
    assert predicted(cli, "wine.csv", *columns).radius.equals(expected.radius)
    assert cli("predict", "model", "wine.csv", *columns)[1].splitlines()[1].startswith("000,0,")
    assert predicted(cli, "wine.csv", *columns, "--report", 0, 3).points.tolist() == [178, 59, 71, 48]
    wine.drop(columns="ash").to_csv("short.csv")
    refused("no column named 'ash'", "predict", "model", "short.csv")


@pytest.mark.parametrize(
    ("flags", "threat"),
    [
        ("--sampling-rate 0.1 --noise-multiplier 3 --steps 60 --models 40 --sigma 0.1", "--test-l2 0.02"),
        ("--mechanism Neighbours(k=60) --features cosines", ""),
        ("--mechanism nest(DPA(partitions=20),GaussianSmoothing(sigma=0.1)) --draws 60", "--largest-trigger 2"),
        ("--mechanism nest(Neighbours(k=30),PatchMasking(patch=1,grid=4))", "--test-patch 1"),
    ],
)
def test_fit_and_predict_on_arrays(cli, digits, flags, threat):
    x, y = digits
    np.savez("digits.npz", x_train=x[30:], y_train=y[30:], x_test=x[:30], y_test=y[:30])
    assert cli("fit", "digits.npz", "--classes", 10, "--out", "model", "--seed", 0, *flags.split())[0] == 0
    table = predicted(cli, "digits.npz", *threat.split())
    assert len(table) == 30 and table.correct.mean() > 0.7 and table.radius.max() >= 2
    assert ("largest_trigger" in table) == ("largest" in threat)


def test_nothing_but_a_torch_model_needs_torch(tmp_path):
    script = """
import sys
import numpy as np
from sklearn.naive_bayes import GaussianNB
from paper_repro import *
x, y = np.random.default_rng(0).random((200, 6, 6)), np.arange(200) % 2
noise, dpa = GaussianSmoothing(sigma=0.1), DPA(partitions=3)
for mechanism, model in [(dpa, None), (compose(dpa, noise), GaussianNB()), (nest(Neighbours(k=9), noise), None)]:
    CertifiedClassifier(mechanism, 2, model=model).fit(x, y).save("model")
    CertifiedClassifier.load("model").certify(x[:3])
train_and_vote((x, y), x, classes=2, mechanism=dpa)
plan(dataset_size=200, radius=1, classes=2).dpsgd.fit(x, y, models=2).predict(x)
try:
    CertifiedClassifier(dpa, 2, model=lambda: None).fit(x, y)
except ImportError as error:
    print(error)
"""
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    hide = "import importlib.util as u; f = u.find_spec; u.find_spec = lambda n, *a: None if n == 'torch' else f(n, *a)"
    result = subprocess.run([sys.executable, "-c", hide + script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "paper_repro[train]" in result.stdout, result.stderr
