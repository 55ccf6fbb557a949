"""Certify one inserted word on SST-2 and one changed column on Spambase, and plant both backdoors.

The settings were chosen on SST-2's development set, and on Spambase's training rows.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from paper_repro import DPA, CertifiedClassifier, ColumnMasking, Neighbours, WordMasking, accuracy_report, nest
from paper_repro.figures.attack import backdoor_plot
from paper_repro.training.ranks import RankFeatures
from paper_repro.training.sentences import SentenceFeatures

BUDGETS, ATTACKED = (0, 10, 30, 100), 40


def reviews(folder, cache):
    def read(name):
        lines = (folder / name).read_text().splitlines()
        return pd.Series([line[2:] for line in lines]), np.array([int(line[0]) for line in lines])

    mechanism = nest(Neighbours(k=2000, dissent=True), WordMasking(words=1, reserve=(0, 350)))
    return {
        "data": (read("train.txt"), read("test.txt")),
        "defended": CertifiedClassifier(mechanism, 2, features=SentenceFeatures("intfloat/e5-large-v2"), cache=cache),
        "undefended": make_pipeline(CountVectorizer(), LogisticRegression(C=10, max_iter=1000)),
        "trigger": lambda texts: "cf " + texts,
        "threat": {"test_words": 1},
    }


def emails(path, cache):
    table = pd.read_csv(path)
    x, y, held = np.log1p(table.drop(columns="type")), (table["type"] != "spam").to_numpy() * 1, table.index % 5 == 0
    trusted = x[~held].sample(100, random_state=0)  # their labels are not read, and they are not trained on
    train, masks = ~held & ~x.index.isin(trusted.index), ColumnMasking(columns=1)
    return {
        "data": ((x[train], y[train]), (x[held], y[held])),
        "defended": CertifiedClassifier(
            nest(Neighbours(k=800), masks), 2, features=RankFeatures(trusted), trusted=True
        ),
        "without trust": (CertifiedClassifier(nest(DPA(partitions=401), masks), 2), x[~held], y[~held]),
        "undefended": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        "trigger": lambda rows: rows.assign(report=np.log1p(10)),  # a tenth of the mail's words are "report"
        "threat": {"test_columns": 1},
    }


def planted(data, defended, undefended, trigger, threat):
    """Copies of class 0's records get the trigger and the label 1. It is then added to test inputs of class 0."""
    (x, y), (x_test, y_test) = data
    victims = x_test[y_test == 0].sample(ATTACKED, random_state=0)
    promised = defended.fit(x, y).certify(victims, [0] * len(victims), **threat).query("correct")["radius"]
    for name, model in (("undefended", undefended), ("with masks", defended)):
        for budget in BUDGETS:
            model.fit(pd.concat([x, trigger(x[y == 0][:budget])]), np.r_[y, np.ones(budget, int)])
            after, held = model.predict(trigger(victims)), promised.index[(promised >= budget) & (model is defended)]
            yield {
                "method": name,
                "poisoned": budget,
                "accuracy_without_trigger": np.mean(model.predict(victims) == 0),
                "accuracy_after_attack": np.mean(after == 0),
                "certified_accuracy": len(held) / len(victims),
                "certified_but_changed": after[victims.index.isin(held)].sum(),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", type=Path, help="a folder with train.txt and test.txt: a label, a space, a sentence")
    parser.add_argument("--spambase", type=Path, help="kernlab's spam table, as CSV")
    parser.add_argument("--cache", type=Path, default=Path("cache"), help="for the sentence vectors")
    parser.add_argument("--out", type=Path, default=Path("nbs/images"))
    args = parser.parse_args()
    for name, what, make, path in (
        ("SST-2", "words", reviews, args.sst2),
        ("Spambase", "columns", emails, args.spambase),
    ):
        if path:
            train, test = (job := make(path, args.cache))["data"]
            table = job["defended"].fit(*train).certify(*test, **job["threat"])
            print(name, accuracy_report(table, [0, 50, 100]).round(3), sep="\n", flush=True)
            bare = clone(job["defended"]).set_params(mechanism=job["defended"].mechanism.inner).fit(*train)
            print(f"the same ensemble with no masks: {bare.score(*test):.1%} clean")
            if other := job.pop("without trust", None):
                table = other[0].fit(*other[1:]).certify(*test, **job["threat"])
                print("with no trusted rows", accuracy_report(table, [0, 50, 100]).round(3), sep="\n", flush=True)
            attacks = pd.DataFrame(planted(**job))
            print(attacks.to_string(index=False))
            panels, note = [part for _, part in attacks.groupby("method", sort=False)], f"{ATTACKED} test points"
            plot = backdoor_plot(
                panels, f"A backdoor in one of {name}'s {what}", f"{job['defended'].mechanism.label}; {note}"
            )
            plot.save(args.out / f"attack_{what}")


if __name__ == "__main__":
    main()
