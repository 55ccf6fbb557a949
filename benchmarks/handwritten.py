"""Time each hand-written kernel beside the library call that would take its place, on one core."""

import hashlib
import timeit
from contextlib import nullcontext
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from paper_repro import in_this_process
from paper_repro.common.randomness import one_thread
from paper_repro.data.hashing import short_digests
from paper_repro.data.messages import Messages
from paper_repro.data.picking import picked
from paper_repro.data.records import as_inputs
from paper_repro.training.backbones import resnet18
from paper_repro.training.batches import BLOCK, fill_normal, poisson_batches
from paper_repro.training.bending import BendingHead
from paper_repro.training.head_step import Head
from paper_repro.training.learners import Task
from paper_repro.training.one_pixel import one_pixel_shortcut
from paper_repro.training.products import in_panels, products
from paper_repro.training.selection import nearest_labels

RECORDS, WIDTH, CLASSES, BATCH = 60_000, 512, 10, 128
RNG = np.random.default_rng(0)


def compare(name, ours, library, calls):
    times = [min(timeit.repeat(action, number=calls, repeat=5)) / calls for action in (ours, library)]
    print(f"{name}: {1000 * times[0]:.3f} ms, against {1000 * times[1]:.3f} ms; ratio {times[1] / times[0]:.1f}")


def noise():
    out, tensor = np.empty(BLOCK * CLASSES * WIDTH, np.float32), torch.empty(BLOCK * CLASSES * WIDTH)
    compare("noise, NumPy", lambda: fill_normal(RNG, out, 3), lambda: RNG.standard_normal(out=out, dtype="f4"), 50)
    compare("noise, torch", lambda: fill_normal(RNG, out, 3), tensor.normal_, 50)


def batches():
    def coins():
        return np.nonzero(RNG.random((BLOCK, RECORDS), np.float32) < BATCH / RECORDS)

    compare("Poisson batches", lambda: poisson_batches(RNG, RECORDS, BATCH / RECORDS), coins, 20)


def head_step():
    rows, labels = RNG.integers(1000, size=(RECORDS, WIDTH), dtype=np.int16), RNG.integers(CLASSES, size=RECORDS)
    head, extra = Head(CLASSES, 1e-4, np.zeros(WIDTH)), np.zeros((CLASSES, WIDTH + 1), np.float32)
    weight, bias, one_hot = head.weight.copy(), head.bias.copy(), np.eye(CLASSES, dtype=np.float32)

    def by_numpy():
        batch = RNG.integers(RECORDS, size=BATCH)
        seen = head.scale * rows[batch] - head.centre
        residuals = softmax(seen @ weight.T + bias, 1) - one_hot[labels[batch]]
        lengths = np.sqrt(np.einsum("ij,ij->i", residuals, residuals) * (np.einsum("ij,ij->i", seen, seen) + 1))
        residuals /= lengths.clip(1)[:, None]
        weight[:] -= 1e-3 * (residuals.T @ seen + extra[:, :-1])
        bias[:] -= 1e-3 * (residuals.sum(0) + extra[:, -1])

    def compiled():
        head.step(rows, labels, RNG.integers(RECORDS, size=BATCH), extra, 1.0, 1e-3)

    compare("a head's step", compiled, by_numpy, 1000)


def similarities():
    records = RNG.integers(-200, 200, (RECORDS, 256), np.int16)
    panels, floats = in_panels(records), records.astype(np.float32)
    out = np.zeros((256, RECORDS), np.float32)

    def compiled():
        return list(products(records[:256], panels))

    compare("256 points times all records", compiled, lambda: np.matmul(floats[:256], floats.T, out=out), 3)


def table_heads():
    x, y = as_inputs(pd.DataFrame(RNG.normal(size=(4096, 8)))), RNG.integers(2, size=4096)
    models = [next(BendingHead().train(Task(x.rows(slice(i, None, 50)), y[i::50], (0, 1)))) for i in range(50)]
    stack = models[0].together(models)
    compare("50 table heads", lambda: stack(x), lambda: [m.matrix(x) @ m.weight.T + m.bias for m in models], 5)


def hashes():
    rows, labels = Messages.of(RNG.random((8192, 10), np.float32)), RNG.integers(256, size=(8192, 8), dtype=np.uint8)
    strings = [message + bytes(label) for message, label in zip(rows, labels)]

    def compiled():
        short_digests(rows.head, rows.places, *rows.pieces[1:], labels)

    compare("8,192 digests", compiled, lambda: [hashlib.sha256(each).digest() for each in strings], 20)


def picking():
    table, parts = RNG.random((5_000_000, 10)), cycle(np.split(RNG.permutation(5_000_000), 100))
    compare("50,000 scattered rows", lambda: picked(table, next(parts)), lambda: table.take(next(parts), 0), 20)


def nearest():
    rows = RNG.normal(0, 2**20, (64, RECORDS)).astype(np.int32)
    labels = np.sort(RNG.integers(CLASSES, size=RECORDS, dtype=np.int32))

    def compiled():
        return nearest_labels([(rows, labels)], np.partition(rows[:, ::32], -171)[:, -171], CLASSES, 4000, 10_000)

    def by_numpy():
        return [np.sort(np.partition(labels - (row << 4), 4000)[:4000]) & 15 for row in rows]

    compare("the 4,000 nearest to 64 points", compiled, by_numpy, 5)


def last_stage():
    model, images = resnet18(CLASSES, pretrained=False), torch.rand(BATCH, 3, 32, 32)

    def step(shortcut):
        with one_pixel_shortcut(model) if shortcut else nullcontext():
            model(images).sum().backward()

    compare("ResNet-18's gradient", lambda: step(True), lambda: step(False), 2)


if __name__ == "__main__":
    with in_this_process(), one_thread():
        for benchmark in (noise, batches, head_step, similarities, nearest, table_heads, hashes, picking, last_stage):
            benchmark()
