"""A stored model is data: it runs nothing, holds no record and no future noise, and each part has one place."""

import json
import os
import pickle
import shutil
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from saved_cases import CASES, IMAGES, LABELS, PRIVATE
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import RandomForestClassifier, StackingClassifier
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import FunctionTransformer

from paper_repro import (
    DPA,
    CertifiedClassifier,
    CertifiedRegressor,
    GaussianSmoothing,
    compose,
    load_votes,
    nest,
    train_and_vote,
)
from paper_repro.ensemble import saving
from paper_repro.training.packing import pack, unpack
from paper_repro.training.weights import read_state, write_state
from paper_repro.votes import merge

DATA, RNG = Path(__file__).parent / "data", np.random.default_rng(0)
X = RNG.normal(size=(600, 4))
Y = (X[:, 0] + RNG.normal(size=600) > 0).astype(int)
NOISE = GaussianSmoothing(sigma=0.5)


def forged(content, change=lambda schema: schema):
    source = zipfile.ZipFile(BytesIO(skops.io.dumps(content)))
    with zipfile.ZipFile(out := BytesIO(), "w") as archive:
        for name in source.namelist():
            data = source.read(name)
            archive.writestr(name, json.dumps(change(json.loads(data))) if name == "schema.json" else data)
    return {"skops": np.frombuffer(out.getvalue(), np.uint8)}


def test_a_forged_folder_calls_nothing(tmp_path):
    """Format 1's checksums are easy to forge, so the attacks go into such a folder."""
    marker, array = str(tmp_path / "marker"), np.frombuffer(b"marker", np.uint8)
    call = {"__module__": "sklearn.metrics._scorer", "__class__": "_cached_call"}
    hidden, stack = FrozenEstimator(array), StackingClassifier([])
    vars(hidden)["__sklearn_tags__"], stack.stack_method_ = np.ravel, ["tofile"]
    attacks = [
        forged(FunctionTransformer(os.mkdir)),
        forged(hidden),
        forged(stack),
        forged(FunctionTransformer(np.save)),
        *(
            forged(
                (None, FrozenEstimator(array), "tofile", marker),
                lambda schema, how=how: {**call, "__loader__": how, "content": schema},
            )
            for how in ("ConstructorFromReduceNode", "FunctionNode", "ObjectNode", "MethodNode", "__init__")
        ),
        {"skops": np.frombuffer(pickle.dumps(os.getcwd), np.uint8)},
    ]
    shutil.copytree(DATA / "models1" / "texts", folder := tmp_path / "model")
    for attack in attacks:
        write_state(next(folder.glob("*/estimator.*")), attack)
        with pytest.raises(ValueError, match="not safe to load|damaged"):
            CertifiedClassifier.load(folder)

    def as_key_type(schema):
        schema["key_types"]["content"][0] |= {"__module__": "os", "__class__": "mkdir"}
        return schema

    with pytest.raises(ValueError):
        unpack(forged({marker: 1}, as_key_type))
    assert not Path(marker).exists()


def edited(folder, **changes):
    (folder / "model.json").write_text(json.dumps({**json.loads((folder / "model.json").read_text()), **changes}))


def test_no_file_can_take_anothers_place_and_no_edit_passes(tmp_path):
    classifier = CertifiedClassifier(DPA(partitions=100), 2).fit(
        pd.DataFrame(X, columns=list("abcd")), Y, folder=tmp_path
    )
    layout = classifier.ensemble_.recipe.layout
    for changes in (
        {"classes": [1, 0]},
        {"layout": {**layout, "columns": list("bacd")}},
        {"format": 1, "probes": None},
    ):
        classifier.save(tmp_path / "model")
        edited(tmp_path / "model", **changes)
        with pytest.raises(ValueError, match="edited model"):
            CertifiedClassifier.load(tmp_path / "model")

    classifier.save(tmp_path / "model")
    shutil.copy(*sorted(tmp_path.glob("model/*/0*")))
    shutil.copy(*sorted(classifier.parts_.glob("0*")))
    with pytest.raises(ValueError, match="copied from elsewhere"):
        CertifiedClassifier.load(tmp_path / "model")
    with pytest.raises(ValueError, match="copied from elsewhere"):
        classifier.fit(pd.DataFrame(X, columns=list("abcd")), Y, folder=tmp_path)


@pytest.mark.parametrize("changes", [{"models": 10**10}, {"models": 10**7, "group": 1}, {"draws": 10**12}, None])
def test_absurd_descriptions_are_refused_before_any_work(tmp_path, changes):
    shutil.copytree(DATA / "models1" / "heads", tmp_path / "model")
    edited(tmp_path / "model", **changes) if changes else (tmp_path / "model/model.json").write_text("[" * 10**6)
    with pytest.raises(ValueError, match="damaged|must be a whole number"):
        CertifiedClassifier.load(tmp_path / "model")


@pytest.mark.parametrize(
    "mechanism", [nest(DPA(partitions=5), NOISE), compose(DPA(partitions=5), NOISE)], ids=["nest", "compose"]
)
def test_nothing_stored_fixes_future_test_noise(mechanism, tmp_path):
    def seeds(classifier):
        return {classifier.vote(X[:1]).settings["query_seed"] for _ in range(2)}

    classifier = CertifiedClassifier(mechanism, 2, draws=20, seed=2**90 + 1).fit(X, Y)
    assert seeds(classifier) == {2**90 + 1}
    unpickled = pickle.loads(pickle.dumps(classifier))
    classifier.save(tmp_path)
    assert len({2**90 + 1} | seeds(unpickled) | seeds(classifier) | seeds(CertifiedClassifier.load(tmp_path))) == 7

    runs = [
        train_and_vote((X, Y), points, mechanism=mechanism, classes=2, folder=tmp_path) for points in (X[:2], X[2:4])
    ]
    assert runs[0].settings["seed"] != runs[1].settings["seed"]
    replay = train_and_vote((X, Y), X[2:4], mechanism=mechanism, classes=2, seed=runs[1].settings["seed"])
    assert np.array_equal(replay.counts, runs[1].counts) and np.array_equal(replay.verdicts, runs[1].verdicts)

    forest = CertifiedClassifier(mechanism, 2, model=RandomForestClassifier(2))
    assert np.array_equal(forest.fit(X, Y).ballots(X), forest.fit(X, Y).ballots(X))


@pytest.mark.parametrize("table", [False, True])
def test_no_training_record_is_stored(table, tmp_path):
    texts = [f"secret{i} {'good' if label else 'bad'}" for i, label in enumerate(Y[:40])]
    length = FunctionTransformer(lambda frame: frame.note.str.len().to_frame())
    x, features = (pd.DataFrame({"note": texts}), length) if table else (texts, lambda rows: [len(rows[0])])
    (classifier := CertifiedClassifier(DPA(partitions=3), 2, features=features).fit(x, Y[:40])).save(tmp_path)
    hashed = pickle.dumps(classifier.set_params(features=HashingVectorizer(n_features=8)).fit(texts, Y[:40]))
    assert not any(b"secret" in content for content in [hashed, *(file.read_bytes() for file in tmp_path.rglob("*.*"))])
    assert CertifiedClassifier.load(tmp_path, features=features).score(x, Y[:40]) > 0.7


def test_a_folder_resumes_only_the_same_code_and_the_same_reading(tmp_path):
    def step(sign):
        class Step(TransformerMixin, BaseEstimator):
            def transform(self, rows):
                return sign * rows

        return Step()

    texts, codes = (
        [f"aa {'bb' * label}" for label in Y],
        pd.DataFrame({"code": np.where(Y, 2, RNG.choice([1, 3], 600))}),
    )
    for x, first, second in [
        (X[:90], {"features": step(1)}, {"features": step(-1)}),
        (texts[:90], *({"features": TfidfVectorizer().fit(["aa bb", word]), "trusted": True} for word in ("aa", "bb"))),
        (codes[:90], {}, {"columns": {"code": "category"}}),
    ]:
        folders = [
            CertifiedClassifier(DPA(partitions=3), 2, **options).fit(x, Y[:90], folder=tmp_path).parts_
            for options in (first, second, second)
        ]
        assert folders[0] != folders[1] == folders[2]


def test_of_two_fits_into_one_folder_neither_is_lost(cli, monkeypatch):
    np.savez("data.npz", x=X, y=Y)
    real = CertifiedClassifier.fit

    def overtaken(self, *args, **options):
        real(CertifiedClassifier(DPA(partitions=7), 2), X, Y).save("model")
        return real(self, *args, **options)

    monkeypatch.setattr(CertifiedClassifier, "fit", overtaken)
    status, _, err = cli("fit", "data.npz", "--classes", 2, "--partitions", 3, "--out", "model")
    assert status == 1 and CertifiedClassifier.load("model").mechanism.partitions == 7
    assert CertifiedClassifier.load(err.split()[-1]).mechanism.partitions == 3


def test_loading_during_a_save_gives_the_new_model(tmp_path, monkeypatch):
    first, second = (CertifiedClassifier(DPA(partitions=count), 2).fit(X, Y) for count in (60, 70))
    first.save(tmp_path)
    pending = [second]

    def interrupted(*args):
        state = read_state(*args)
        if pending:
            pending.pop().save(tmp_path)
        return state

    monkeypatch.setattr(saving, "read_state", interrupted)
    assert CertifiedClassifier.load(tmp_path).mechanism.partitions == 70


def test_another_scikit_learn_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.__version__", "0.1")
        classifier = CertifiedClassifier(DPA(partitions=3), 2, model=GaussianNB()).fit(X, Y)
        for model in classifier.ensemble_.groups[0].models:
            vars(model)["version"], model.model.sigma_ = "0.1", vars(model.model).pop("var_")  # its old name
        classifier.save(tmp_path)
    with pytest.raises(ValueError, match="fitted with scikit-learn 0.1, and this is"):
        CertifiedClassifier.load(tmp_path).predict(X)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")
@pytest.mark.parametrize(
    "folder", sorted(DATA.glob("models*/*/")), ids=lambda folder: f"{folder.parent.name} {folder.name}"
)
def test_every_released_format_gives_the_same_votes_and_can_be_saved_again(folder, tmp_path):
    _, x, _, own = CASES[name := folder.name.replace("-", " ")]
    CertifiedClassifier.load(folder, **own).save(tmp_path)
    for place in (folder, tmp_path):
        counts = CertifiedClassifier.load(place, **own).vote(x[120:], seed=7).counts
        assert counts.tolist() == json.loads((folder.parent / "counts.json").read_text())[name]


def test_a_stored_regressor_and_votes_by_contributor_open():
    table = CertifiedRegressor.load(DATA / "regressor2").certify([[0.0], [50.0]], radius=1)
    assert np.allclose(table.prediction, [-0.033184, 96.361402], atol=1e-6) and table.attrs["unit"] == "contributors"
    votes = load_votes(DATA / "format3.npz")
    assert (votes.counts.tolist(), votes.abstentions.tolist()) == ([[8, 0], [0, 8]], [1, 1])
    assert votes.certify().radius.tolist() == [3, 3] and votes.certify().attrs["unit"] == "contributors"


@pytest.mark.filterwarnings("ignore")
def test_splines_that_an_older_scipy_stored_still_open():
    """Within the records' range, the basis functions add up to 1."""
    for fitted in CertifiedClassifier.load(DATA / "splines1").ensemble_.groups[0].models:
        (spline,) = fitted.model[0].bsplines_
        assert spline.k == 3 and spline([0.4, 0.6]).shape == (2, 7) and np.allclose(spline([0.4, 0.6]).sum(1), 1)


def test_a_parameter_that_is_newer_than_the_file_gets_its_default():
    del (older := RidgeClassifier(alpha=3)).tol
    assert unpack(pack(older))[0].get_params() == RidgeClassifier(alpha=3).get_params()


def test_a_copied_file_is_noticed_in_format_1_too(tmp_path):
    shutil.copytree(DATA / "models1" / "heads", tmp_path / "model")
    edited(tmp_path / "model", mechanism=[{"kind": "DPA", "partitions": 20}])
    shutil.copy(*sorted(tmp_path.glob("model/*/0*"))[:2])
    with pytest.raises(ValueError, match="are the same"):
        CertifiedClassifier.load(tmp_path / "model")


def test_the_parts_of_a_released_run_open_and_are_left_alone(tmp_path):
    shutil.copytree(DATA / "parts1", tmp_path, dirs_exist_ok=True)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    sets = (IMAGES[:120], LABELS[:120]), (IMAGES[120:], LABELS[120:])
    votes = train_and_vote(*sets, mechanism=PRIVATE, classes=3, models=16, seed=0, folder=tmp_path)
    assert all(file.read_bytes() == content for file, content in before.items())
    assert (
        np.abs(merge([load_votes(file) for file in before if file.suffix == ".npz"]).counts - votes.counts).max() <= 1
    )
    assert [read_state(file)["weight"].shape for file in before if file.suffix == ".safetensors"] == [(3, 3, 64)]
