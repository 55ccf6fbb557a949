"""Time `CertifiedClassifier` on MNIST pixels beside a plain scikit-learn loop, and one query to a loaded ensemble."""

import argparse
import time
from tempfile import TemporaryDirectory

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import RidgeClassifier

from paper_repro import DPA, CertifiedClassifier, plan
from paper_repro.experiments.datasets import load_source


def timed(action):
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def plain_loop(x, y, points, partitions, workers):
    """It gets its partitions for free, by position, and only counts votes."""

    def ballots(share):
        return [RidgeClassifier().fit(x[i::partitions], y[i::partitions]).predict(points) for i in share]

    shares = Parallel(workers)(map(delayed(ballots), np.array_split(np.arange(partitions), workers)))
    return np.apply_along_axis(np.bincount, 0, np.concatenate(shares), minlength=10).argmax(0)


def one_query(classifier, vectors):
    with TemporaryDirectory() as folder:
        classifier.save(folder)
        loaded = CertifiedClassifier.load(folder)
    return [1000 * timed(lambda vector=vector: loaded.certify(vector[None]))[1] for vector in vectors][10:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="mnist, or the path of an .npz copy")
    parser.add_argument("--partitions", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    (x, y), (points, labels) = ((side.x.numbers().reshape(len(side), -1), side.y) for side in load_source(args.data))

    dpa = CertifiedClassifier(DPA(partitions=args.partitions), 10, progress=False)
    jobs = {
        "plain loop": lambda: plain_loop(x, y, points, args.partitions, 1),
        "the loop, in a process for each of 2 cores": lambda: plain_loop(x, y, points, args.partitions, 2),
        "paper_repro": lambda: dpa.fit(x, y).certify(points).prediction,
    }
    best = {}
    for name, job in jobs.items():
        predictions, seconds = zip(*(timed(job) for _ in range(args.repeats)))
        best[name] = min(seconds)
        print(f"{name}: {best[name]:.2f} s, accuracy {np.mean(predictions[0] == labels):.3f}")
    print("speedup:", ", ".join(f"{best[name] / best['paper_repro']:.1f} over {name}" for name in list(jobs)[:2]))

    option = plan(dataset_size=2000, radius=20, width=x.shape[1]).dpsgd
    heads, seconds = timed(lambda: option.fit(x[:2000], y[:2000], workers=1, progress=False))
    print(f"{option.models:,} DP-SGD heads on one core: {seconds:.0f} s, where the plan said {option.seconds:.0f} s")
    for name, classifier in (("ridge", dpa), ("DP-SGD", heads)):
        times = one_query(classifier, points[:210])
        print(f"one vector, loaded {name} heads: median {np.median(times):.1f} ms, slowest {max(times):.1f} ms")


if __name__ == "__main__":
    main()
