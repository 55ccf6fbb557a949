"""Text pipelines that share their tokens answer exactly as they would alone."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline

from paper_repro import DPA, CertifiedClassifier
from paper_repro.data.inputs import Texts
from paper_repro.training.tokens import sharing_tokens

RNG = np.random.default_rng(0)
WORDS = [
    "the",
    "Film",
    "film",
    "café",
    "cafe",
    "a\0b",
    "a\0c",
    "\ud800",
    "dull,",
    "映画",
    *(f"w{i}" for i in range(40)),
]
TEXTS = [" ".join(WORDS[i] for i in RNG.integers(len(WORDS), size=RNG.integers(12))) for _ in range(200)]
Y = np.arange(200) % 2
VECTORIZERS = [
    TfidfVectorizer(),
    TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, dtype=np.float32),
    TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3), max_features=30, norm="l1"),
    TfidfVectorizer(lowercase=False, binary=True, use_idf=False, token_pattern=r"\S+"),
    CountVectorizer(stop_words="english", strip_accents="unicode"),
    CountVectorizer(vocabulary=["w3", "film", "absent"], binary=True),
    CountVectorizer(),
]


@pytest.mark.parametrize("texts", [TEXTS[100:], [""], ["unknown"], ["film " * 70_000]], ids=range(4))
def test_every_vectorizer_gives_its_own_matrix_whichever_came_before(texts):
    x = Texts(texts)
    for start, vectorizer in enumerate(VECTORIZERS):
        model = make_pipeline(vectorizer).fit(TEXTS[10 * start : 10 * start + 30])
        ours, theirs = sharing_tokens(model, x).transform(texts), model.transform(texts)
        assert (type(ours), ours.shape) == (type(theirs), theirs.shape)
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(ours, part), getattr(theirs, part), strict=True)
        assert model.transform(["film"] * 3).shape[0] == 3  # the model itself is unchanged


def test_an_ensemble_splits_each_text_once_and_casts_its_models_own_votes(monkeypatch):
    model, read, build = make_pipeline(TfidfVectorizer(), MultinomialNB()), [], TfidfVectorizer.build_analyzer
    classifier = CertifiedClassifier(DPA(partitions=12), 2, model=model).fit(TEXTS, Y)
    own = sum(each.model.predict(TEXTS) for group in classifier.ensemble_.groups for each in group.models)
    monkeypatch.setattr(TfidfVectorizer, "build_analyzer", lambda self: lambda t: read.append(t) or build(self)(t))
    assert classifier.vote(TEXTS).counts[:, 1].tolist() == own.tolist() and read == TEXTS


def test_a_vectorizer_that_holds_a_function_is_left_alone():
    model = make_pipeline(TfidfVectorizer(preprocessor=str.upper)).fit(TEXTS)
    assert sharing_tokens(model, Texts(TEXTS)) is model
