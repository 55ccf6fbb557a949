"""Compare DP-SGD's default learning rate with the best of a grid, for plans of radius 20 and 200."""

import argparse

import numpy as np

from paper_repro import plan
from paper_repro.experiments.datasets import load_source
from paper_repro.training.heads import LinearHead


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="mnist, cifar10, or an .npz file of features or images")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--records", type=int, help="train on the first so many")
    args = parser.parse_args()
    train, test = load_source(args.data, args.classes)
    train = train.rows(slice(args.records))
    for radius, models in ((20, 200), (200, 1000)):  # the noisier plan needs all its models to average the noise out
        option = plan(dataset_size=len(train), radius=radius, classes=args.classes).dpsgd

        def score(rate, option=option, radius=radius, models=models):
            classifier = option.fit(train, model=LinearHead(learning_rate=rate), models=models, seed=0, progress=False)
            table = classifier.certify(test)
            return table.correct.mean(), (table.correct & (table.radius >= radius // 2)).mean()

        rates = (20 / radius) ** 0.5 * 0.03 * 2.5 ** np.arange(6)
        default, grid = score(None), np.array([score(rate) for rate in rates])
        print(f"radius {radius}, noise multiplier {option.mechanism.noise_multiplier:g}")
        for column, name in enumerate(("accuracy", f"certified at {radius // 2}")):
            listed = " ".join(f"{rate:.2g}: {value:.3f}" for rate, value in zip(rates, grid[:, column]))
            print(f"  {name}: default {default[column]:.3f}, best {grid[:, column].max():.3f} ({listed})")


if __name__ == "__main__":
    main()
