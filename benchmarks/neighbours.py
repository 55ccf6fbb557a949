"""Time certifying MNIST's test set by its k nearest neighbours, beside only predicting it with scikit-learn."""

import argparse
import resource
import time

import numpy as np
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from paper_repro import CertifiedClassifier, Neighbours
from paper_repro.experiments.datasets import load_source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="mnist, or the path of an .npz copy")
    parser.add_argument("--k", type=int, default=5000)
    args = parser.parse_args()
    (x, y), (points, labels) = ((side.x.numbers().reshape(len(side), -1), side.y) for side in load_source(args.data))

    start = time.perf_counter()
    table = CertifiedClassifier(Neighbours(k=args.k), 10, progress=False).fit(x, y).certify(points, labels)
    ours, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"paper_repro: {ours:.1f} s, accuracy {table.correct.mean():.4f}, peak memory of the process {peak:.2f} GB")

    theirs = []
    for metric in ("euclidean", "cosine"):  # the same order on unit vectors, by two different routes
        start = time.perf_counter()
        model = KNeighborsClassifier(args.k, algorithm="brute", metric=metric, n_jobs=-1).fit(normalize(x), y)
        accuracy = np.mean(model.predict(normalize(points)) == labels)
        theirs.append(time.perf_counter() - start)
        print(f"scikit-learn, {metric}: {theirs[-1]:.1f} s, accuracy {accuracy:.4f}")
    print(f"speedup: {min(theirs) / ours:.1f}")


if __name__ == "__main__":
    main()
