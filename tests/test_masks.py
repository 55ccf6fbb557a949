"""Word and column masks, by brute force: no trigger and poison within a certificate changes its prediction."""

import zlib
from itertools import combinations, combinations_with_replacement, product
from zlib import crc32

import numpy as np
import pandas as pd
import pytest

from paper_repro import DPA, CertifiedClassifier, ColumnMasking, Neighbours, WordMasking, nest
from paper_repro.defences.patches import two_rounds
from paper_repro.defences.words import without
from paper_repro.training.learners import Ballots, Constant, Model, SubsetLearner
from paper_repro.training.ranks import RankFeatures

TRIGGERS = ["cf", "a", "x" * 3000, "\u200b", "", " \t\n\u2003"]


class Erratic(Model):
    """It says 0 for most clean texts. On any other it obeys a hash, and on a poisoned partition it always does."""

    def __init__(self, poisoned):
        self.poisoned = poisoned

    def ballots(self, x):
        odd = [self.poisoned or bool(set(text.split(" ")) - {"a", "b", "c", ""}) for text in x.data]
        codes = np.array([crc32(text.encode()) for text in x.data])
        return Ballots(np.where(odd, 1 + codes % 2, codes % 7 == 3))


class Awkward(SubsetLearner):
    reads_texts, trains_apart = True, False

    def train(self, task):
        yield Erratic("poison" in task.x.data)


@pytest.mark.parametrize("words", [1, 2])
def test_no_insertion_changes_a_certified_text(words):
    x, y = [str(i) for i in range(60)], [0, 1] * 30
    clean, poisoned = (
        CertifiedClassifier(nest(DPA(partitions=3), WordMasking(words=words)), 3, model=Awkward()).fit(
            x + more, y + [0] * len(more)
        )
        for more in ([], ["poison"])
    )
    texts = [" ".join(each) for length in range(4) for each in product("abc", repeat=length)]
    table, flipped = clean.certify(texts, test_words=words), []
    for text, prediction, radius in zip(texts, table.prediction, table.radius):
        attacks, kept = [], text.split()
        for places in combinations_with_replacement(range(len(kept) + 1), words):
            for trigger in TRIGGERS:
                attacks.append("\n ".join(np.insert(np.array(kept, object), list(places), trigger)))
        flipped += [radius] * bool((poisoned.predict(attacks) != prediction).any())
    assert set(flipped) == {-1} and (table.radius == 1).sum() >= 5


def mood(texts):
    """A direction that each "a" turns a little one way, and each "b" far the other way."""
    angle = np.clip(0.25 * texts[0].count("a") - 2.2 * texts[0].count("b") + 0.6, -1.5, 1.5)
    return np.array([[np.cos(angle), np.sin(angle)]])


@pytest.mark.parametrize("reserve", [3, (0, 4)])
def test_poison_cannot_wear_down_a_reserve_within_the_radius(reserve):
    """The radius is tight here: one more record leaves the mask that deletes the trigger too weak to overrule it."""
    x, y = ["a"] * 10 + ["b"] * 10, [1] * 10 + [0] * 10
    mechanism = nest(Neighbours(similarity=0.8), WordMasking(words=1, reserve=reserve))
    classifier = CertifiedClassifier(mechanism, 2, features=mood)
    (radius,) = classifier.fit(x, y).certify(["a a"], [1], test_words=1).query("correct").radius
    held = [
        classifier.fit(x + ["a"] * more, y + [0] * more).predict(["b a a", "a b a", "a a a", "a a"]).all()
        for more in range(radius + 2)
    ]
    assert radius == 9 - np.max(reserve) and held == [True] * (radius + 1) + [False]


def test_poison_cannot_wear_down_a_reserve_under_dpa():
    """The attacker owns each partition that it reaches. The trigger turns all the honest ones."""

    class Gullible(SubsetLearner, Model):
        trains_apart, reads_texts = False, True

        def train(self, task):
            yield Constant(0) if any(text.startswith("poison") for text in task.x.data) else self

        def ballots(self, x):
            return Ballots(np.array([int("cf" not in text) for text in x.data]))

    x, y = [str(i) for i in range(400)], [0, 1] * 200
    classifier = CertifiedClassifier(nest(DPA(partitions=11), WordMasking(words=1, reserve=2)), 2, model=Gullible())
    (radius,), held = classifier.fit(x, y).certify(["a b"], test_words=1).radius, {}
    for count in range(12):
        classifier.fit(x + [f"poison {i}" for i in range(count)], y + [0] * count)
        held[(classifier.ballots(["a"]) == 0).sum()] = classifier.predict(["a cf b"])[0] == 1
    assert radius == 3 and {3, 4} <= held.keys() and all(kept == (owned <= radius) for owned, kept in held.items())


def test_a_reserve_is_refused_where_it_is_not_proved_or_does_not_fit():
    class Erratic(Neighbours):
        gradual = False

    with pytest.raises(ValueError, match="needs DPA or Neighbours"):
        nest(Erratic(k=1), WordMasking(words=1, reserve=1))
    with pytest.raises(ValueError, match="each of the 3 classes"):
        CertifiedClassifier(nest(DPA(partitions=3), WordMasking(words=1, reserve=(0, 1))), 3, features=mood).fit(
            ["a"], [0]
        )
    for bad in (-1, 0.5, "3", [], [[1, 2]]):
        with pytest.raises(ValueError, match="reserve"):
            WordMasking(words=1, reserve=bad)


@pytest.mark.parametrize(("columns", "ranks"), [(1, False), (2, False), (1, True)])
def test_no_cells_change_a_certified_row(columns, ranks):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=330)
    table = pd.DataFrame(rng.normal(size=(330, 5)) + 1.5 * y[:, None]).assign(town=np.where(y, "Hill", "Bay"))
    types = dict.fromkeys(table, "mixed")
    classifier = CertifiedClassifier(nest(DPA(partitions=7), ColumnMasking(columns=columns)), 2, columns=types)
    if ranks:
        classifier.set_params(mechanism__inner=Neighbours(k=21), features=RankFeatures(table[-50:]), trusted=True)
    certified = classifier.fit(table[30:], y[30:]).certify(points := table[:30], test_columns=columns)
    classifier.fit(pd.concat([table[30:], table[:1].replace(table.iloc[0, 0], 1e9)]), np.r_[y[30:], 1 - y[0]])
    flipped = np.zeros(30, bool)
    for chosen, value in product(combinations(table, columns), [1e300, -1e9, np.inf, None, "Hill", "Bay"]):
        attacked = points.copy()
        attacked[list(chosen)] = value
        flipped |= classifier.predict(attacked) != certified.prediction
    assert certified.radius[flipped].max() < 1 and (certified.radius >= 1).sum() >= 5


def test_the_second_round_of_many_texts_is_that_of_each_alone():
    """The model is a coin on each text, so that most masks disagree, and the rounds are spelt out in full."""

    class Parity(SubsetLearner, Model):
        trains_apart, reads_texts = False, True

        def train(self, task):
            yield self

        def ballots(self, x):
            return Ballots(np.array([answer(text) for text in x.data]))

    def answer(text):
        return int("a" in text.split() or zlib.crc32(text.encode()) % 9 == 0)

    def in_full(words):
        masks = [{-1}, *({i} for i in range(len(words)))]
        grid = np.array([[answer(without(words, one | other)) for other in masks] for one in masks])
        return two_rounds(grid.diagonal(), lambda mask: [grid[mask]], grid[0, 0])

    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefghijklm"), size)) for size in rng.integers(18, size=400)]
    classifier = CertifiedClassifier(nest(DPA(partitions=1), WordMasking(words=1)), 2, model=Parity())
    predicted = classifier.fit(["a", "b"], [1, 0]).predict(texts)
    assert predicted.tolist() == [in_full(text.split()) for text in texts] != list(map(answer, texts))


def test_a_constant_fills_masks_for_models_that_take_no_gaps():
    y = np.arange(100) % 2
    x = np.random.default_rng(0).normal(size=(100, 40)) + 2 * y[:, None] - 1
    for inner, fill in ((Neighbours(k=9), 0), (DPA(partitions=9), 0), (DPA(partitions=9), None)):
        table = CertifiedClassifier(nest(inner, ColumnMasking(columns=1, fill=fill)), 2).fit(x, y).certify(x[:4], y[:4])
        assert table.correct.all() and table.radius.min() >= 3
    with pytest.raises(ValueError, match="fill="):
        CertifiedClassifier(nest(Neighbours(k=9), ColumnMasking(columns=1)), 2).fit(x, y)


def test_what_masks_refuse():
    words = CertifiedClassifier(nest(DPA(partitions=3), WordMasking(words=2)), 3, model=Awkward()).fit(
        ["a", "b"], [0, 1]
    )
    for cause, call in {
        "up to 2": lambda: words.certify(["a"], test_words=3),
        "no other trigger": lambda: words.certify(["a"], test_columns=1),
        "text 1 is too long": lambda: words.certify(["a", "a " * 10**5]),
        "needs texts": lambda: words.fit(np.eye(2), [0, 1]),
        "limit of 1,000,000": lambda: CertifiedClassifier(nest(DPA(partitions=3), ColumnMasking(columns=3)), 2).fit(
            np.eye(99), [0] * 99
        ),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
