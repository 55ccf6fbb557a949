"""One record may change one vote, or move a clipped sum by the clip norm, whatever the user's code does."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import Parallel, delayed, parallel_config
from PIL import Image
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier
from torch import nn
from torch.nn import functional

from paper_repro import (
    DPA,
    DPSGD,
    Bagging,
    CertifiedClassifier,
    GaussianSmoothing,
    Neighbours,
    compose,
    in_this_process,
    train_and_vote,
)
from paper_repro.common.randomness import one_thread
from paper_repro.data.inputs import digests
from paper_repro.data.records import as_inputs, as_records
from paper_repro.training.backbones import TimmFeatures, resnet18
from paper_repro.training.bounded import BoundedHead
from paper_repro.training.clipping import Clipper, add_by_layer, add_by_record, trainable
from paper_repro.training.coarse import ColourLayout, Contours
from paper_repro.training.features import Cosines, Strokes
from paper_repro.training.networks import PartitionNetwork, PrivateNetwork
from paper_repro.training.pairs import PairHead
from paper_repro.training.ranks import RankFeatures

RECORDS, WIDTH = 90, 16


class Net(nn.Module):
    """A few layers, wired up by `wiring(self, x)`. With a zeroed head, every gradient below it starts at zero."""

    def __init__(self, wiring, zeroed=False):
        super().__init__()
        self.wiring, self.seen = wiring, 0
        self.a, self.b, self.quarter = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(4, WIDTH)
        self.words, self.head = nn.Embedding(50, WIDTH, max_norm=1.0), nn.Linear(WIDTH, 2)
        self.attend, self.recur = nn.MultiheadAttention(WIDTH, 2), nn.GRU(4, WIDTH, 2, dropout=0.5)
        self.register_buffer("total", torch.zeros(()))
        if zeroed:
            nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.wiring(self, x))


def remember(net, x):
    net.seen = net.seen + x.detach().mean()
    return net.a(x) + net.seen


WIRINGS = {
    "time first": lambda net, x: net.quarter(x.view(len(x), -1, 4).transpose(0, 1)).relu().mean(0),
    "doubled batch": lambda net, x: sum(net.a(torch.cat([x, x.flip(1)])).relu().chunk(2)),
    "layer twice": lambda net, x: net.a(net.a(x).relu()),
    "weight reused": lambda net, x: net.a(x).relu() @ net.a.weight,
    "centres the batch": lambda net, x: net.a(x) - 0.9 * net.a(x).mean(0),
    "centres the gradient": lambda net, x: (z := net.a(x)) + 9 * (z.mean(0) - z.mean(0).detach()),
    "attends over records": lambda net, x: net.attend(x, x, x)[0],
    "looks at the range": lambda net, x: net.a(x / 255 if x.max() > 2 else x),
    "keeps a buffer": lambda net, x: net.a(x) + net.total.add_(x.detach().mean()).clone(),
    "keeps an attribute": remember,
    "renormalises": lambda net, x: net.words((10 * x).clamp(0, 49).long()).mean(1),
    "recurrent": lambda net, x: net.recur(x.view(len(x), -1, 4).transpose(0, 1))[0][-1],
    "writes to its input": lambda net, x: net.a(x.mul_(0.5)),
}


def hooked():
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 2))
    model[0].register_forward_hook(lambda layer, inputs, output: output - 0.9 * output.mean(0))
    return model


def tied():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2))
    model[2].weight = model[0].weight
    return model


def stacked(*layers):
    return lambda: nn.Sequential(nn.Linear(WIDTH, 8), *layers, nn.Linear(8, 2))


NETWORKS = {
    **{name: lambda wiring=wiring: Net(wiring, zeroed=True) for name, wiring in WIRINGS.items()},
    "plain": stacked(nn.ReLU(inplace=True)),
    "batch norm": stacked(nn.BatchNorm1d(8), nn.Dropout(0.3)),
    "group norm": stacked(nn.GroupNorm(2, 8)),
    "softmax over records": stacked(nn.Softmax(0)),
    "hooked": hooked,
    "tied": tied,
}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()


def clipped_sum(clipper, x, y, hashes=None):
    sums = clipper.zeros()
    clipper(y, 1, lambda part: x[part, None], sums, hashes)
    return flat(sums)


@pytest.mark.parametrize("name", NETWORKS)
def test_one_record_moves_a_clipped_sum_by_at_most_the_clip_norm(name, here):
    torch.manual_seed(0)
    clipper, x, y = Clipper(NETWORKS[name](), (WIDTH,), 0.1), torch.rand(13, WIDTH), torch.randint(2, (13,))
    for parameter in trainable(clipper.model):  # as after some steps: the head is no longer zero
        parameter.data += torch.randn_like(parameter) / 3
    state, before = flat(clipper.model.state_dict().values()), clipped_sum(clipper, x[1:], y[1:])
    for value in (1.0, 100.0, -1e4, 1e30):
        x[0] = value
        assert (clipped_sum(clipper, x, y) - before).norm() <= 0.1 * (1 + 1e-4)
    assert before.norm() > 0.01 and flat(clipper.model.state_dict().values()).equal(state)
    torch.testing.assert_close(clipped_sum(clipper, x[1:].flip(0), y[1:].flip(0)), before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("own_call", [0, np.inf])
def test_the_fast_route_equals_the_plain_loop_on_any_convolution(own_call, monkeypatch):
    monkeypatch.setattr("paper_repro.training.clipping.OWN_CALL", own_call)
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(60):
        size, stride, padding = rng.integers([[1], [1], [0]], [[6], [7], [4]], (3, 2))
        kernel = rng.integers(1, np.minimum(size + 2 * padding, 5) + 1)
        convolution = nn.Conv2d(3, 8, *(tuple(each.tolist()) for each in (kernel, stride, padding)))
        convolution.weight.requires_grad_(rng.random() < 0.9)
        model = nn.Sequential(convolution, nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
        clipper, y = Clipper(model, (3, *size), 0.5), torch.randint(2, (5,))
        views, sums = torch.rand(5, rng.integers(1, 4), 3, *size), [clipper.zeros(), clipper.zeros()]
        for add, total in zip((add_by_layer, add_by_record), sums):
            add(model, views, y, 0.5, total, False)
        torch.testing.assert_close(*sums, atol=1e-4, rtol=0)


def test_terms_that_cancel_cannot_hide_a_large_gradient():
    """Two views of one record that nearly agree, with opposite gradients."""
    from paper_repro.training.clipping import _factors, _ghost, _stored

    torch.manual_seed(0)
    for size in (10, 3e2, 3e3, 1e5):
        v, g = size * torch.randn(40, 1, 512), torch.randn(40, 1, 32)
        for a, g_i in zip(torch.cat([v, v + torch.randn(40, 1, 512)], 1).split(1), torch.cat([g, -g], 1).split(1)):
            squared, weighted_sum = _ghost(a, g_i)
            total = weighted_sum(_factors(squared, 1.0))
            assert squared.sqrt() * (1 + 1e-9) >= (g_i.double().mT @ a.double()).norm() and total.norm() <= 1
    long = torch.randn(1, 512, 4608) ** 3
    assert _stored(long)[0].sqrt() == pytest.approx(long.double().norm().item(), rel=1e-6)


def test_rounding_in_bfloat16_does_not_let_one_record_move_the_others():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 64), nn.Linear(64, 2))
    clipper, x, y = Clipper(model, (1, 12, 12), 0.1, mixed=True), torch.rand(40, 1, 12, 12), torch.randint(2, (40,))
    hashes, shapes = digests(as_inputs(x))[:, 0], []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    whole, rest, one = (clipped_sum(clipper, x[part], y[part], hashes[part]) for part in np.s_[:, 1:, :1])
    assert (whole - rest - one).norm() < 1e-6 and len(set(shapes)) == 1


def test_the_fast_route_is_taken_only_where_it_is_known_to_be_right(here):
    fast = {name for name, make in NETWORKS.items() if Clipper(make(), (WIDTH,)).add is add_by_layer}
    assert fast == {"plain", "batch norm", "group norm"}
    for group_norm in (False, True):
        assert Clipper(resnet18(2, pretrained=False, group_norm=group_norm), (1, 8, 8)).add is add_by_layer
    records_as_channels = nn.Sequential(nn.Flatten(1, 2), nn.Conv2d(1, 1, 3), nn.Flatten(), nn.Linear(36, 2))
    assert Clipper(records_as_channels, (1, 8, 8)).add is not add_by_layer


class Careless(ClassifierMixin, BaseEstimator):
    """Draws from every shared generator, in amounts that depend on the data, and scribbles on what it is given."""

    def fit(self, x, y):
        np.random.rand(len(x))  # noqa: NPY002
        jitter = np.random.rand() + random.random()  # noqa: NPY002
        jitter += np.random.default_rng().random() + torch.rand(()).item()
        self.model_ = RidgeClassifier().fit(x + jitter / 10, y)
        x[:] = 0
        return self

    def predict(self, x):
        x -= x.mean(0) / 2
        return self.model_.predict(x + np.random.rand() / 9)  # noqa: NPY002


class Shaken(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return torch.tensor(self.x[index]).float() + torch.rand(WIDTH) / 3 + random.random(), self.y[index]


def table(x):
    """A wild row brings a new first category, a missing value among integers and a word among numbers."""
    wild = x[:, 0] > 1
    towns = np.where(wild, "Aachen", np.where(x[:, 0] > 0.5, "Oslo", "Rome"))
    age = pd.Series([None if w else int(40 * v) for w, v in zip(wild, x[:, 1])])
    size = pd.Series(["large" if w else v for w, v in zip(wild, x[:, 2])])
    return pd.DataFrame({"town": pd.Categorical(towns, pd.unique(towns)), "age": age, "size": size})


def texts(x):
    return [" ".join(f"w{i}" for i in np.flatnonzero(row > 0.5)) + " wild" * int(row[0] > 1) + " end" for row in x]


def byte_rows(x):
    return [np.float32(row > 0).reshape(4, 4) if row[0] > 1 else np.uint8(row > 0.5).reshape(4, 4) for row in x]


def photos(x):
    squares = (Image.fromarray(np.uint8(255 * row.clip(0, 1)).reshape(4, 4)) for row in x)
    return [image.convert("RGB").resize((9, 5)) if row[0] > 1 else image for image, row in zip(squares, x)]


def images(x):
    return x.clip(0, 1).reshape(-1, 4, 4)


def codes(frame):
    return np.stack([frame.town.cat.codes, frame.age.fillna(0)], 1)


BY_TYPE = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector("town|age", dtype_exclude="int"))
)


def one_pixel():
    image = nn.Unflatten(1, (WIDTH, 1, 1))
    return nn.Sequential(image, nn.Conv2d(WIDTH, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


TREES = GridSearchCV(Pipeline([("c", RidgeClassifier())]), {"c": [ExtraTreeClassifier()]}, cv=KFold(2, shuffle=True))
ZOO = {
    "ridge": {},
    "in place": {"model": make_pipeline(MinMaxScaler(copy=False), LogisticRegression())},
    "shuffled search": {"model": TREES},
    "own workers": {"model": BaggingClassifier(Careless(), 2, n_jobs=2)},
    "careless": {"model": Careless()},
    "dropout": {
        "model": PartitionNetwork(lambda: Net(lambda net, x: functional.dropout(net.a(x))), 0.01, max_epochs=2)
    },
    **{f"network: {name}": {"model": PartitionNetwork(make, 0.01, max_epochs=2)} for name, make in NETWORKS.items()},
    "range function": {"features": lambda batch: batch / 255 if batch.max() > 1 else batch},
    "random function": {"features": lambda batch: batch.mul_(2) + torch.randn_like(batch)},
    "batch transformer": {"features": FunctionTransformer(lambda x: x / x.max())},
    **{f"extractor: {name}": {"features": Net(wiring)} for name, wiring in WIRINGS.items()},
    "strokes and cosines": {"form": images, "features": [Strokes(2), Cosines(2)]},
    "random dataset": {"dataset": Shaken},
    "bytes and floats": {"form": byte_rows},
    "photos": {"form": photos, "image_size": 4},
    "photos at their own size": {"form": photos, "features": Cosines(2)},
    "sparse": {"form": lambda x: sparse.csr_matrix(x * (x > 0.5)), "model": LogisticRegression()},
    "sparse ridge": {"form": lambda x: sparse.csc_array(x * (x > 0.5))},
    "texts": {"form": texts, "model": make_pipeline(TfidfVectorizer(), LogisticRegression())},
    "hashed texts": {"form": texts, "features": HashingVectorizer(n_features=64)},
    "table": {"form": table},
    "category codes": {"form": table, "model": make_pipeline(FunctionTransformer(codes), RidgeClassifier())},
    "column types": {"form": table, "model": make_pipeline(BY_TYPE, RidgeClassifier())},
    "with noise": {"noise": [GaussianSmoothing(sigma=0.3)], "seed": 0, "draws": 1},
    "one pixel in bfloat16": {
        "model": PartitionNetwork(one_pixel, 0.01, batch_size=4, max_epochs=2, precision="bfloat16")
    },
    "pair head": {"model": PairHead()},
    "bounded head": {"model": BoundedHead()},
    "ranks": {"features": RankFeatures(np.random.default_rng(9).random((30, WIDTH))), "trusted": True},
    "table of Arrow strings": {"form": lambda x: table(x).astype(str).astype("string[pyarrow]")},
    "contours and colours": {"form": images, "features": [Contours(2), ColourLayout(2)]},
}


def sample(seed):
    rng = np.random.default_rng(seed)
    x = rng.random((RECORDS + 100, WIDTH)).astype(np.float32)
    return x[:RECORDS], (x[:RECORDS, 0] + rng.normal(0, 0.4, RECORDS) > 0.5).astype(int), x[RECORDS:], rng


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ZOO)
def test_one_record_changes_one_dpa_model_and_shuffling_changes_none(name):
    options, (x, y, test, rng) = dict(ZOO[name]), sample(list(ZOO).index(name))
    form, dataset = options.pop("form", np.array), options.pop("dataset", lambda *pair: pair)
    mechanism = compose(DPA(partitions=4), *options.pop("noise", ()))

    def ballots(x, y):
        """Each model's ballots, on so many points that a model can hardly change unseen."""
        return CertifiedClassifier(mechanism, 2, workers=1, **options).fit(dataset(form(x), y)).ballots(form(test))

    before, shuffle = ballots(x, y), rng.permutation(RECORDS)
    assert np.array_equal(ballots(x[shuffle], y[shuffle]), before) and before.min() == 0
    assert len({column.tobytes() for column in before.T}) > 1
    for changed in ((np.vstack([np.full((1, WIDTH), 1000.5), x]), np.append(1, y)), (x[1:], y[1:])):
        assert (ballots(*changed) != before).any(0).sum() <= 1


@pytest.mark.parametrize("name", ["ridge", "careless", "table", "range function", "random dataset"])
def test_a_bagged_model_depends_on_its_own_sample_alone(name):
    """The sample is pinned by the records' hashes, so that the same models can be trained on both sides."""
    options, (x, y, test, _) = dict(ZOO[name]), sample(0)
    form, dataset = options.pop("form", np.array), options.pop("dataset", lambda *pair: pair)

    @dataclass(frozen=True, kw_only=True)
    class Pinned(Bagging):
        def members(self, hashes, models, rngs):
            return [np.flatnonzero(hashes >> np.uint64(2 * model) & np.uint64(3) == 0) for model in models]

    fitted = CertifiedClassifier(Pinned(rate=0.25), 2, models=24, seed=0, workers=1, **options)
    before, after = (
        fitted.fit(dataset(form(a), b)).ballots(form(test))
        for a, b in ((x, y), (np.vstack([np.full((1, WIDTH), 1000.5), x]), np.append(1, y)))
    )
    (wild,) = (
        as_records(dataset(form(np.vstack([np.full((1, WIDTH), 1000.5), x[:9]])), y[:10] * 0 + 1), None, 2)
        .identity[:1, 0]
        .tolist()
    )
    sampled = np.array([wild >> 2 * model & 3 == 0 for model in range(24)])
    assert np.array_equal(before[:, ~sampled], after[:, ~sampled]) and (before != after).any()


@pytest.mark.parametrize("model", [Careless(), PartitionNetwork(NETWORKS["centres the batch"], max_epochs=9)], ids=type)
def test_a_test_point_does_not_depend_on_the_others(model):
    x, y, test, _ = sample(0)
    classifier = CertifiedClassifier(DPA(partitions=4), 2, model=model, workers=1).fit(x, y)
    assert np.array_equal(classifier.vote(np.vstack([test, 1000 * test])).counts[:100], classifier.vote(test).counts)


@pytest.mark.parametrize(
    ("mechanism", "options"),
    [
        (DPSGD(sampling_rate=0.2, noise_multiplier=1, steps=10), {"models": 8}),
        (DPSGD(sampling_rate=0.2, noise_multiplier=1, steps=10, input_sigma=0.1), {"models": 8}),
        (
            DPSGD(sampling_rate=0.2, noise_multiplier=1, steps=12),
            {"models": 6, "model": PrivateNetwork(stacked(), 0.2, 18)},
        ),
        (Bagging(rate=0.2), {"models": 8}),
        (Neighbours(k=7), {}),
    ],
)
def test_order_changes_nothing_under_any_mechanism(mechanism, options):
    x, y, test, rng = sample(0)
    x[:30], shuffle = x[0], rng.permutation(RECORDS)  # equal inputs under both labels
    first, second = (
        train_and_vote((x[order], y[order]), test, classes=2, mechanism=mechanism, seed=1, workers=1, **options)
        for order in (slice(None), shuffle)
    )
    assert np.array_equal(first.counts, second.counts) and first.counts.std(0).all()


def dropout_votes(workers=2):
    x, y, test, _ = sample(0)
    model = PartitionNetwork(stacked(nn.Dropout(0.5)), max_epochs=20)
    return train_and_vote((x, y), test, classes=2, mechanism=DPA(partitions=6), model=model, workers=workers).counts


@pytest.mark.parametrize("kind", ["sparse rows", "many words"])
def test_the_sparse_solver_learns_and_keeps_records_apart(kind):
    rng = np.random.default_rng(0)
    codes = rng.integers(700, size=9001)
    x, y = pd.DataFrame({"code": [f"w{code}" for code in codes], "noise": rng.normal(size=9001)}), codes % 3
    x.iloc[-1, 1] = 1e300
    if kind == "sparse rows":
        x = sparse.hstack([sparse.csr_array((np.ones(9001), (range(9001), codes))), x[["noise"]].to_numpy()], "csr")
    classifier = CertifiedClassifier(DPA(partitions=3), 3)
    before = classifier.fit(x[:-1], y[:-1]).ballots(x[:500])
    assert (before == y[:500, None]).mean() > 0.9
    assert (classifier.fit(x, y).ballots(x[:500]) != before).any(0).sum() <= 1


@pytest.mark.parametrize("form", [np.array, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("rule", [Neighbours(k=40), Neighbours(similarity=0.3), Neighbours(k=40, root=True)], ids=str)
def test_one_record_moves_one_neighbours_vote(rule, form):
    """The added record makes the second column a common one, and shifts the sample that suggests the cut-off."""
    rng = np.random.default_rng(0)
    x, y = rng.random((1320, 60)) * (rng.random((1320, 60)) < np.linspace(0.01, 0.2, 60)), rng.integers(3, size=1320)
    x[:, 1], x[0] = np.arange(1320) % 40 == 0, 1e200
    before, after = (
        CertifiedClassifier(rule, 3).fit(form(x[start:1241]), y[start:1241]).vote(form(x[1241:])).counts
        for start in (1, 0)
    )
    assert (after - before).max() <= 1 and (after - before).clip(0).sum(1).max() == 1
    dense = CertifiedClassifier(rule, 3).fit(x[:1241], y[:1241])
    assert np.array_equal(dense.vote(x[1241:]).counts, after)


def test_other_peoples_parallel_loops_do_not_change_exact_votes():
    expected = dropout_votes(1)
    with parallel_config("threading"):
        found = [dropout_votes()]
    with ThreadPoolExecutor(2) as threads:
        found += threads.map(dropout_votes, (1, 1))
    found += Parallel(2)([delayed(dropout_votes)()])
    assert all(np.array_equal(counts, expected) for counts in found)
    assert not torch.are_deterministic_algorithms_enabled()


def test_state_that_cannot_be_seeded_is_refused():
    own, (x, y, test, _) = np.random.default_rng(), sample(0)
    jitter = make_pipeline(FunctionTransformer(lambda x: x + own.random()), RidgeClassifier())

    class Noisy(Shaken):
        def __getitem__(self, index):
            return self.x[index] + own.random(), self.y[index]

    for train, options, cause in [
        ((x, y), {"model": jitter}, "not repeatable"),
        ((x, y), {"features": lambda batch: batch + own.random()}, "generator of its own"),
        (Noisy(x, y), {}, "other values each time"),
        (torch.utils.data.DataLoader(Shaken(x, y)), {}, "sampler would void the certificate"),
    ]:
        with pytest.raises(ValueError, match=cause):
            train_and_vote(train, test, classes=2, mechanism=DPA(partitions=3), **options)


@pytest.mark.parametrize("model", [None, DecisionTreeClassifier()])
def test_rounding_does_not_swallow_the_noise(model):
    """Two timestamps on either side of a float32 boundary. No certificate may cover both with different classes."""
    start, y = float(np.float32(1.7e9)), np.arange(400) % 2
    x = np.stack([start + 128 * y, np.linspace(0, 1, 400)], 1)
    mechanism = compose(DPA(partitions=10), GaussianSmoothing(sigma=1.0))
    classifier = CertifiedClassifier(mechanism, 2, model=model, seed=0).fit(x, y)
    table = classifier.certify(np.array([[start + value, 0.5] for value in (63.9, 64.1, 0, 128)]), test_l2=1)
    assert (table.radius >= 0).tolist() == [False, False, True, True]
    with pytest.raises(ValueError, match="lose digits"):
        classifier.vote(np.array([[2**60, 0]]))


def test_the_users_generators_and_settings_are_left_alone(request):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    before = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()  # noqa: NPY002
    dropout_votes(1)
    TimmFeatures("test_resnet", image_size=9, precision="float32", pretrained=False)(torch.zeros(1, 3, 8, 8))
    assert before == (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist())  # noqa: NPY002
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    with in_this_process(), one_thread():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
