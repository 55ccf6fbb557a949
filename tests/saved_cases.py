"""Every mechanism and learner, as a user's module would define them. `test_saving` imports this in two processes."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy import sparse
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from torch import nn

from paper_repro import (
    DPA,
    DPSGD,
    Bagging,
    ColumnMasking,
    GaussianSmoothing,
    LaplaceSmoothing,
    Neighbours,
    PatchMasking,
    WordMasking,
    compose,
    nest,
)
from paper_repro.training.bounded import BoundedHead
from paper_repro.training.coarse import ColourLayout, Contours
from paper_repro.training.features import Cosines, Strokes
from paper_repro.training.learners import Linear, SubsetLearner
from paper_repro.training.networks import PartitionNetwork
from paper_repro.training.pairs import PairHead
from paper_repro.training.partitions import TableHead
from paper_repro.training.ranks import RankFeatures

DIGITS = load_digits()
IMAGES, LABELS = DIGITS.images[DIGITS.target < 3][:126] / 16, DIGITS.target[DIGITS.target < 3][:126]
NAMES = np.array(["zero", "one", "two"])[LABELS]
TABLE = pd.DataFrame(
    {
        "ink": np.where(np.arange(126) % 7, IMAGES.sum((1, 2)), np.nan),
        "middle": pd.cut(IMAGES[:, 4, 4], [-1, 0.3, 0.8, 1]),
        "hint": np.where(np.arange(126) % 3, NAMES, None),
    }
)
TEXTS = [f"this is a {name} number {i}" for i, name in enumerate(NAMES)]
PHOTOS = [Image.fromarray(np.uint8(255 * image)).resize((8 + i % 3, 9)) for i, image in enumerate(IMAGES)]

BAGS = Bagging(rate=0.2)
FEW, NOISE = DPA(partitions=3), GaussianSmoothing(sigma=0.2)
PRIVATE = DPSGD(sampling_rate=0.3, noise_multiplier=1, steps=6, batch_size=36)


def network(activation=nn.Tanh):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), activation(), nn.Flatten(), nn.Linear(72, 3))


def extractor(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.LayerNorm(9))


def powered(exponent=2, C=1.0):
    return make_pipeline(FunctionTransformer(lambda x: x**exponent), LogisticRegression(C=C))


class Own(RidgeClassifier):
    pass


def columns():
    numbers = SimpleImputer(), make_column_selector(dtype_include="number")
    return make_pipeline(make_column_transformer(numbers, (OneHotEncoder(handle_unknown="ignore"), ["hint"])), Own())


@dataclass(frozen=True)
class Centroids(SubsetLearner):
    def train(self, task):
        rows = task.x.numbers().reshape(len(task.y), -1)
        means = np.stack([rows[task.y == label].mean(0) for label in range(3)])
        yield Linear(np.float32(means), -(means**2).sum(1) / 2)

    def restore(self, state, task):
        return Linear(state["weight"], state["bias"])


# The mechanism, the inputs, options that are stored, and options that must be passed again.
CASES = {
    "ridge": (FEW, IMAGES, {}, {}),
    "ridge, Laplace": (compose(FEW, LaplaceSmoothing(scale=0.2)), IMAGES, {"draws": 9}, {}),
    "heads": (compose(PRIVATE, NOISE), IMAGES, {"models": 20, "features": [Strokes(3), Cosines(3)]}, {}),
    "private network": (replace(PRIVATE, steps=40), IMAGES, {"models": 2}, {"model": network}),
    "partition network": (
        compose(FEW, NOISE),
        IMAGES,
        {"draws": 9},
        {"model": PartitionNetwork(network, 0.01, max_epochs=9)},
    ),
    "forest": (FEW, IMAGES, {"model": RandomForestClassifier(3)}, {}),
    "search": (FEW, IMAGES, {"model": GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3]}, cv=KFold(2))}, {}),
    "boosting": (
        FEW,
        TABLE[["ink"]].assign(hint=pd.Categorical(NAMES)),
        {"model": HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3)},
        {},
    ),
    "own function": (FEW, IMAGES, {}, {"model": powered()}),
    "own class": (FEW, TABLE, {}, {"model": columns()}),
    "table": (FEW, TABLE, {}, {}),
    "linear table": (FEW, TABLE, {"model": TableHead()}, {}),
    "texts": (FEW, TEXTS, {"model": make_pipeline(TfidfVectorizer(), LogisticRegression())}, {}),
    "text extractor": (FEW, TEXTS, {}, {"features": lambda texts: [[text.count(c) for c in "zent"] for text in texts]}),
    "torch extractor": (FEW, IMAGES, {}, {"features": extractor()}),
    "neighbours": (Neighbours(k=20, dissent=True), IMAGES, {}, {}),
    "threshold, masked": (nest(Neighbours(similarity=0.8), PatchMasking(patch=1, grid=3)), IMAGES, {}, {}),
    "nested": (nest(FEW, NOISE), IMAGES, {"draws": 30}, {}),
    "nested, Laplace": (nest(Neighbours(k=20), LaplaceSmoothing(scale=0.1)), IMAGES, {"draws": 30}, {}),
    "partitions, masked": (nest(FEW, PatchMasking(patch=1, grid=3)), IMAGES, {}, {}),
    "columns, masked": (nest(FEW, ColumnMasking(columns=1)), IMAGES[:, 3], {}, {}),
    "words, masked": (
        nest(FEW, WordMasking(words=1, reserve=(0, 1, 0))),
        [f"{text} {text}" for text in TEXTS],
        {"model": make_pipeline(TfidfVectorizer(), LogisticRegression())},
        {},
    ),
    "bagged ridge": (BAGS, IMAGES, {"models": 60}, {}),
    "bagged table": (BAGS, TABLE, {"models": 20}, {}),
    "bagged estimator, smoothed": (compose(BAGS, NOISE), IMAGES, {"models": 12, "model": RidgeClassifier()}, {}),
    "bagged network": (BAGS, IMAGES, {"models": 2}, {"model": PartitionNetwork(network, 0.01, max_epochs=9)}),
    "moved records": (replace(PRIVATE, input_sigma=0.1), IMAGES, {"models": 20}, {}),
    "own learner": (FEW, IMAGES, {}, {"model": Centroids()}),
    "sparse": (FEW, sparse.csr_matrix(IMAGES.reshape(126, -1)), {}, {}),
    "sparse neighbours": (Neighbours(k=20), sparse.csr_matrix(IMAGES.reshape(126, -1)), {}, {}),
    "paired table": (FEW, TABLE, {"model": PairHead()}, {}),
    "bounded table": (FEW, TABLE, {"model": BoundedHead()}, {}),
    "ranks": (Neighbours(k=20), TABLE, {"features": RankFeatures(TABLE[::3]), "trusted": True}, {}),
    "coarse features": (FEW, IMAGES, {"features": [Contours(3), ColourLayout(3)]}, {}),
    "photos": (compose(FEW, NOISE), PHOTOS, {"image_size": 8, "draws": 9}, {}),
}
