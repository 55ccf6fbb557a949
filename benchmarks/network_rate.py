"""Compare learning rates for DP-SGD on the whole ResNet-18, on 5,000 images held out from the training set.

A short run stands in for the paper's 8 epochs at noise multiplier 3. With 1/k of the steps, k times the rate and
1/sqrt(k) of the noise, the gradients can carry the weights as far, and the noise scatters them as widely.
"""

import argparse
from functools import partial

import numpy as np

from paper_repro import DPSGD, CertifiedClassifier
from paper_repro.experiments.datasets import load_source
from paper_repro.training.backbones import resnet18
from paper_repro.training.networks import PrivateNetwork

BATCH, EPOCHS, SIGMA = 128, 8, 3.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="mnist, cifar10, or an .npz file of images in 10 classes")
    parser.add_argument("rates", type=float, nargs="+", help="for the full run")
    parser.add_argument("--group-norm", action="store_true")
    parser.add_argument("--shorter", type=int, default=16, help="k; 1 is the full run")
    args = parser.parse_args()
    records, k = load_source(args.data, 10)[0], args.shorter
    held_out, train = map(records.rows, np.split(np.random.default_rng(0).permutation(len(records)), [5000]))
    steps = round(EPOCHS * len(records) / BATCH / k)
    mechanism = DPSGD(sampling_rate=BATCH / len(train), noise_multiplier=SIGMA / k**0.5, steps=steps)
    for rate in args.rates:
        model = PrivateNetwork(partial(resnet18, 10, group_norm=args.group_norm), learning_rate=k * rate)
        classifier = CertifiedClassifier(mechanism, 10, model=model, models=1, seed=0).fit(train)
        print(f"rate {rate:g}: {classifier.vote(held_out).accuracy():.1%}", flush=True)


if __name__ == "__main__":
    main()
