"""Time jobs on sparse rows, large tables, files and photos beside a plain scikit-learn loop, with one worker.

Each job runs in a process of its own, at each scale, after a small run that loads the libraries of both sides.
The times are CPU seconds, and the memory is what a side adds to the process at its peak.
"""

import argparse
import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import pandas as pd
import psutil
from PIL import Image
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from threadpoolctl import threadpool_limits

import paper_repro
from paper_repro import DPA, CertifiedClassifier, CertifiedRegressor, ColumnMasking, Neighbours, WordMasking, nest
from paper_repro.cli import main as command
from paper_repro.training.partitions import TableHead

RNG, WARM_UP = np.random.default_rng(0), 0.04
WORDS = OneHotEncoder(handle_unknown="ignore"), ["town", "job"]
LINEAR = make_pipeline(make_column_transformer(WORDS, remainder=StandardScaler()), RidgeClassifier())
HINGES = make_pipeline(make_column_transformer(WORDS, remainder=SplineTransformer(degree=1)), RidgeClassifier())
TFIDF = make_pipeline(TfidfVectorizer(), LogisticRegression())


def measured(action):
    """The result of `action`, its CPU seconds, and the GB that it added."""
    gc.collect()
    process, over = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not over.wait(0.05):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    start = time.process_time()
    with redirect_stdout(StringIO()):
        result, seconds = action(), time.process_time() - start
    over.set(), watcher.join()
    return result, seconds, (max(sizes) - sizes[0]) / 1e9


def compare(name, ours, plain=None, repeats=1):
    """With `repeats`, the sides take turns, and the medians are printed."""
    runs = []
    for _ in range(repeats):
        (first, seconds, memory), (second, theirs, _) = measured(ours), measured(plain or tuple)
        runs.append((seconds, theirs, memory))
    (seconds, theirs, _), memory = np.median(runs, 0), np.max(runs, 0)[2]
    beside = f"{theirs:.3g} | {seconds / theirs:.2g}" if plain else " | "
    print(f"| {name} | {seconds:.3g} | {beside} | {memory:.2f} |", flush=True)
    return first, second


def certified(mechanism, model=None):
    mechanism = DPA(partitions=mechanism) if isinstance(mechanism, int) else mechanism
    return CertifiedClassifier(mechanism, 2, model=model, workers=1, progress=False)


def loop(model, x, y, partitions):
    return [clone(model).fit(x[i::partitions], y[i::partitions]) for i in range(partitions)]


def table(rows, towns=20, decimals=3):
    x = pd.DataFrame(RNG.normal(size=(rows := int(rows), 8)).round(decimals)).add_prefix("x")
    x = x.assign(
        town=np.char.add("town", RNG.integers(towns, size=rows).astype(str)), job=RNG.choice(list("abc"), rows)
    )
    return x, (x.x0 + RNG.normal(size=rows) > 0).to_numpy() * 1


def texts(count):
    return [" ".join(f"w{word}" for word in row) for row in RNG.zipf(1.3, (int(count), 20)) % 100_000]


def run(*words):
    if command([part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]):
        raise RuntimeError(f"{words} failed")


def sparse_rows(scale, folder):
    rows, width = int(10_000 * scale), int(100_000 * scale)
    x, y = sparse.random(rows, width, 50 / width, "csr", random_state=RNG), RNG.integers(2, size=rows)
    compare("Sparse rows: fit", lambda: certified(50).fit(x, y), lambda: loop(RidgeClassifier(), x, y, 50))
    ours, plain = certified(Neighbours(k=100)), KNeighborsClassifier(100, metric="cosine")
    sides = lambda: ours.fit(x, y).certify(x[:1000]), lambda: plain.fit(x, y).predict(x[:1000])
    compare("Sparse neighbours", *sides, repeats=5)


def tables(scale, folder):
    for name, towns in (("A mixed table", 20), ("5,000 levels", 5000)):
        x, y = table(500_000 * scale, towns)
        kinds = [("linear head", TableHead(), LINEAR), ("default head", None, HINGES), ("pipeline", LINEAR, LINEAR)]
        for kind, ours, plain in kinds[: 3 - (towns > 20)]:
            sides = partial(certified(100, ours).fit, x, y), partial(loop, plain, x, y, 100)
            compare(f"{name}, {kind}: fit", *sides, repeats=5)


def one_row(scale, folder):
    x, y = table(50_000 * scale)
    models = loop(LINEAR, x, y, partitions := int(1000 * min(scale, 1)))
    for kind, model in (("linear", TableHead()), ("default", None)):
        (ours := certified(partitions, model).fit(x, y)).certify(x[:1])
        compare(f"One row, {kind} heads", partial(ours.certify, x[1:2]), lambda: [m.predict(x[1:2]) for m in models])


def files(scale, folder):
    x, y = table(1_000_000 * scale)
    x.assign(label=y).to_csv(data := folder / "a.csv", index=False)
    del x, y

    def fit():
        rows = pd.read_csv(data)
        return loop(LINEAR, rows, rows.pop("label"), 100)

    def predict():
        rows = pd.read_csv(data)
        print(pd.Series(sum(model.predict(rows) for model in models)).to_csv())

    def ours():
        out = Path(mkdtemp(dir=folder), "model")  # a new folder, so that nothing is resumed
        run("fit", data, "--classes 2 --partitions 100 --workers 1 --model TableHead() --out", out)
        return out

    saved, models = compare("`fit` on a CSV file", ours, fit, repeats=3)
    compare("`predict` on it", lambda: run("predict", saved, data), predict)
    x, y = table(200_000 * scale, decimals=15)
    x.assign(label=y).to_csv(data, index=False)
    compare("`fit` on a CSV file whose numbers all differ", ours, fit, repeats=3)


def photos(scale, folder):
    paths = [folder / f"{i}.jpg" for i in range(max(int(20 * scale), 2))]
    for path in paths:
        Image.fromarray(RNG.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize((4000, 3000)).save(path)

    def plain():
        return RidgeClassifier().fit([np.ravel(Image.open(path).resize((32, 32))) for path in paths], y)

    y = np.arange(len(paths)) % 2
    compare("Photos of 12 megapixels: fit", lambda: certified(3).fit(paths, y), plain, repeats=3)


def saving(scale, folder):
    y = np.arange(len(x := texts(100_000 * scale))) // 20 % 2
    classifier, models = certified(20, TFIDF).fit(x, y), loop(TFIDF, x, y, 20)

    def ours():
        classifier.save(folder)
        return CertifiedClassifier.load(folder)

    compare("Save and load TF-IDF pipelines", ours, lambda: pickle.loads(pickle.dumps(models)))
    sizes = sum(file.stat().st_size for file in folder.rglob("*.*")) / 1e6, len(pickle.dumps(models)) / 1e6
    print(f"| Their size in MB | {sizes[0]:.3g} | {sizes[1]:.3g} | {sizes[0] / sizes[1]:.2g} | |")


def neighbours(scale, folder):
    x, points = (RNG.standard_normal((int(rows), 256), np.float32) for rows in (120_000 * scale, 4000 * min(scale, 1)))
    y, ours, plain = (
        RNG.integers(2, size=len(x)),
        certified(Neighbours(k=2000)),
        KNeighborsClassifier(2000, metric="cosine"),
    )
    compare("Dense neighbours", lambda: ours.fit(x, y).certify(points), lambda: plain.fit(x, y).predict(points), 3)


def newer_jobs(scale, folder):
    """Contributors, regression and a plan, each from Python and as a command."""
    x, y = table(100_000 * scale)
    who, price = RNG.integers(len(x) // 20, size=len(x)), 3 * x.x0 + x.x1.abs() + RNG.normal(size=len(x))
    x.assign(label=y, who=who).to_csv(sent := folder / "sent.csv", index=False)
    x.assign(label=price.round(2)).to_csv(prices := folder / "prices.csv", index=False)
    x[:500].assign(label=y[:500]).to_csv(sample := folder / "sample.csv", index=False)
    ridge, flags = clone(HINGES).set_params(ridgeclassifier=Ridge()), "--partitions 51 --workers 1 --out"

    def by_contributor(rows, labels, ids):
        return [clone(HINGES).fit(rows[ids % 51 == i], labels[ids % 51 == i]) for i in range(51)]

    def contributors_from_file():
        rows = pd.read_csv(sent)
        return by_contributor(rows[x.columns], rows.label, rows.who)

    def median(rows, targets):
        return np.median([model.predict(rows) for model in loop(ridge, rows, targets, 51)], 0)

    def regress():
        run("fit", prices, "--regression", flags, folder / "prices")
        run("predict", folder / "prices", prices, "--radius 5")

    regressor = CertifiedRegressor(DPA(partitions=51), workers=1, progress=False)
    compare("Contributors: fit", lambda: certified(51).fit(x, y, groups=who), lambda: by_contributor(x, y, who))
    fit = partial(run, "fit", sent, "--classes 2 --group who", flags, folder / "sent")
    compare("Contributors, as a command", fit, contributors_from_file)
    compare("Regression: fit, certify", lambda: regressor.fit(x, price).certify(x, radius=5), lambda: median(x, price))
    compare("Regression, as commands", regress, lambda: median((rows := pd.read_csv(prices))[x.columns], rows.label))
    if scale >= 1:
        size, trusted = 3500 * scale, (x[:500], y[:500])
        compare("Plan from 500 rows", lambda: paper_repro.plan(dataset_size=size, radius=10, classes=2, sample=trusted))
        compare(
            "Plan, as a command", lambda: run(f"plan --dataset-size {size} --radius 10 --classes 2 --sample", sample)
        )


def masks(scale, folder):
    """The plain side asks its models about the same views, and leaves out the second round."""
    (x, y), words, points = table(20_000), texts(4000), int(200 * scale)
    hidden = [(first, second) for i, first in enumerate(x) for second in x.columns[i:]]
    x.assign(label=y).to_csv(folder / "columns.csv", index=False)
    pd.DataFrame({"text": words, "label": y[:4000]}).to_csv(folder / "words.csv", index=False)

    def columns():
        views = pd.concat([x[:points].assign(**{name: x[name][0] for name in pair}) for pair in hidden])
        return sum(model.predict(views) for model in loop(HINGES, x, y, 51))

    def deletions():
        views = [" ".join(row[:i] + row[i + 1 :]) for row in map(str.split, words[:points]) for i in range(21)]
        return sum(model.predict(views) for model in loop(TFIDF, words, y[:4000], 21))

    def commands(name, mechanism, *flags):
        pd.read_csv(folder / f"{name}.csv")[:points].to_csv(new := folder / "new.csv", index=False)
        run(
            "fit",
            folder / f"{name}.csv",
            "--classes 2 --workers 1 --mechanism",
            mechanism,
            *flags,
            "--out",
            folder / name,
        )
        run("predict", folder / name, new, *flags, f"--test-{name} 1")

    by_column = certified(nest(DPA(partitions=51), ColumnMasking(columns=1)))
    by_word = certified(nest(DPA(partitions=21), WordMasking(words=1)), TFIDF)
    compare("Column masks", lambda: by_column.fit(x, y).certify(x[:points], test_columns=1), columns)
    compare(
        "Column masks, as commands",
        lambda: commands("columns", "nest(DPA(partitions=51),ColumnMasking(columns=1))"),
        columns,
    )
    compare("Word masks", lambda: by_word.fit(words, y[:4000]).certify(words[:points], test_words=1), deletions)
    flags = "--text text --model __main__:tfidf"
    compare(
        "Word masks, as commands",
        lambda: commands("words", "nest(DPA(partitions=21),WordMasking(words=1))", flags),
        deletions,
    )


def tfidf():
    return TFIDF


JOBS = {
    job.__name__: job for job in (sparse_rows, tables, one_row, files, photos, saving, neighbours, newer_jobs, masks)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--scale", type=int, nargs="+", default=[1, 10], help="multiplies the size of each job")
    parser.add_argument("--here", action="store_true", help="run one job at one scale in this process")
    args = parser.parse_args()
    if args.here:
        os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # one thread for the neighbour search too
        with paper_repro.in_this_process(), threadpool_limits(1), TemporaryDirectory() as small:
            with redirect_stdout(StringIO()):
                JOBS[args.jobs[0]](WARM_UP, Path(small))
            with TemporaryDirectory() as folder:
                return JOBS[args.jobs[0]](args.scale[0], Path(folder))
    for scale in args.scale:
        print(
            f"\n| Job, at {scale} times its size | Ours, s | Plain, s | Ratio | Ours, GB |\n{'|---' * 5}|", flush=True
        )
        for name in args.jobs or JOBS:
            subprocess.run([sys.executable, __file__, name, "--here", "--scale", str(scale)], check=True)


if __name__ == "__main__":
    main()
