"""Time DP-SGD per linear head, beside Opacus's hooks and its ghost clipping, on the same features and cores."""

import argparse
import time
import warnings

import numpy as np
import torch
from opacus import PrivacyEngine

from paper_repro import DPSGD
from paper_repro.training.data import make_data
from paper_repro.training.ensembles import Ensemble
from paper_repro.training.heads import LinearHead
from paper_repro.training.runs import Run

BATCH, CLASSES, SIGMA = 128, 10, 3.0


def ours(x, y, epochs, models):
    mechanism = DPSGD(sampling_rate=BATCH / len(x), noise_multiplier=SIGMA, steps=round(epochs * len(x) / BATCH))
    learner = LinearHead(batch_size=BATCH, centring_steps=0)
    run = Run(Ensemble(make_data((x, y), x[:10], CLASSES), mechanism, learner, models=models, device="cpu"), {})
    start = time.perf_counter()
    run.execute(progress=False)
    return (time.perf_counter() - start) / models


def opacus(x, y, epochs, mode):
    model = torch.nn.Linear(x.shape[1], CLASSES)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), BATCH)
    loss = torch.nn.CrossEntropyLoss()
    model, optimizer, *rest, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=loss,
        data_loader=loader,
        noise_multiplier=SIGMA,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    loss = rest[0] if rest else loss
    start = time.perf_counter()
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss(model(inputs), labels).backward()
            optimizer.step()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"records": 60_000, "features": 512, "epochs": 8, "models": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=args.records)
    x = (rng.random((CLASSES, args.features))[y] + rng.random((args.records, args.features))).astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True)

    peers = {mode: opacus(x, y, args.epochs, mode) for mode in ("hooks", "ghost")}
    seconds = ours(x, y, args.epochs, args.models)
    for name, value in {**{f"Opacus, {mode}": value for mode, value in peers.items()}, "paper_repro": seconds}.items():
        print(f"{name}: {value:.3f} s per model")
    print(f"speedup: {min(peers.values()) / seconds:.1f}")


if __name__ == "__main__":
    main()
