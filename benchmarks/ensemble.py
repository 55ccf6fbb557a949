"""Time DP-SGD per linear head beside Opacus and `torch.func.vmap`, on the same features and cores.

Every peer gets directly indexed Poisson batches and a process on each core. Its start-up is not timed, and ours is.
It runs before us and after, and its better time counts.
"""

import argparse
import time
import warnings
from itertools import count, islice

import numpy as np
import torch
from joblib import Parallel, cpu_count, delayed
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch.nn.functional import cross_entropy, linear

from paper_repro import DPSGD, train_and_vote
from paper_repro.training.batches import BLOCK, poisson_batches
from paper_repro.training.heads import LinearHead

BATCH, CLASSES, SIGMA = 128, 10, 3.0


def features(records, width):
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=records)
    x = (rng.random((CLASSES, width))[y] + rng.random((records, width))).astype(np.float32)
    return x / np.linalg.norm(x, axis=1, keepdims=True), y


def ours(x, y, steps, models):
    mechanism = DPSGD(sampling_rate=BATCH / len(x), noise_multiplier=SIGMA, steps=steps)
    options = {"model": LinearHead(centring_steps=0), "models": models, "progress": False}
    start = time.perf_counter()
    train_and_vote((x, y), x[:10], classes=CLASSES, mechanism=mechanism, **options)
    return (time.perf_counter() - start) / models


def opacus_step(model, ghost):
    sgd, loss = torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.CrossEntropyLoss()
    options = {"noise_multiplier": SIGMA, "max_grad_norm": 1.0, "expected_batch_size": BATCH}
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0) if ghost else GradSampleModule(model)
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(sgd, **options)
    loss = DPLossFastGradientClipping(wrapped, optimizer, loss) if ghost else loss

    def step(inputs, labels):
        optimizer.zero_grad(set_to_none=True)
        loss(wrapped(inputs), labels).backward()
        optimizer.step()

    return step


def vmap_step(model):
    weights = [parameter.detach() for parameter in model.parameters()]
    per_record = torch.func.vmap(torch.func.grad(lambda w, x, y: cross_entropy(linear(x, *w), y)), (None, 0, 0))

    def step(inputs, labels):
        gradients = [gradient.flatten(1) for gradient in per_record(weights, inputs, labels)]
        factors = torch.hypot(*(gradient.norm(dim=1) for gradient in gradients)).clamp_min(1).reciprocal()
        for weight, gradient in zip(weights, gradients):
            weight.view(-1).sub_(factors @ gradient + SIGMA * torch.randn(weight.numel()), alpha=0.1 / BATCH)

    return step


def one_peer_model(x, y, steps, mode):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    x, y, model, rng = torch.tensor(x), torch.tensor(y), torch.nn.Linear(x.shape[1], CLASSES), np.random.default_rng()
    step = vmap_step(model) if mode == "vmap" else opacus_step(model, mode == "Opacus, ghost clipping")
    blocks = (poisson_batches(rng, len(x), BATCH / len(x)) for _ in count())
    batches = (torch.from_numpy(records[when == i]) for when, records in blocks for i in range(BLOCK))
    step(x[:BATCH], y[:BATCH])
    start = time.perf_counter()
    for batch in islice(batches, steps):
        step(x.index_select(0, batch), y[batch])
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"records": 60_000, "features": 512, "epochs": 8, "models": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    (x, y), steps, cores = features(args.records, args.features), round(args.epochs * args.records / BATCH), cpu_count()

    def peer(mode):
        return np.mean(Parallel(cores)([delayed(one_peer_model)(x, y, steps, mode)] * cores)) / cores

    before = {mode: peer(mode) for mode in ("Opacus, hooks", "Opacus, ghost clipping", "vmap")}
    seconds = ours(x, y, steps, args.models)
    peers = {mode: min(first, peer(mode)) for mode, first in before.items()}
    for name, value in {**peers, "paper_repro": seconds}.items():
        print(f"{name}: {value:.3f} s per model")
    print(f"speedup: {min(peers.values()) / seconds:.1f}")


if __name__ == "__main__":
    main()
