"""Time clipped ResNet-18 gradients per record beside Opacus: with 50 views, and with one."""

import argparse
import time
import warnings

import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torchvision.models import resnet18

from paper_repro.training.clipping import Clipper, trainable
from paper_repro.training.independence import choose_device, freeze

DEVICE = choose_device()


def network():
    return freeze(resnet18(num_classes=10)).to(DEVICE)


def per_record(action, records, repeats):
    """The quickest of a few calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        action()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:]) / records


def ours(views, labels):
    clipper = Clipper(network(), views.shape[2:], micro_batch=800)
    return lambda: clipper(labels, views.shape[1], views.__getitem__, clipper.zeros())


def opacus(views, labels, mode):
    model, (records, count) = network(), views.shape[:2]
    for layer in model.modules():
        layer.inplace, layer.training = False, not isinstance(layer, nn.BatchNorm2d)
    options = {"noise_multiplier": 0, "max_grad_norm": 1.0, "expected_batch_size": records}
    sgd, loss = torch.optim.SGD(trainable(model), lr=0), nn.CrossEntropyLoss()
    if mode == "ghost":
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0, strict=False)
        optimizer = DPOptimizerFastGradientClipping(sgd, **options)
        loss = DPLossFastGradientClipping(wrapped, optimizer, loss)
    else:
        wrapped = GradSampleModule(model, strict=False) if mode == "hooks" else GradSampleModuleExpandedWeights(model)
        optimizer = DPOptimizer(sgd, **options)

    def clipped_sum():
        optimizer.zero_grad(set_to_none=True)
        loss(wrapped(views.flatten(0, 1)), labels.repeat_interleave(count)).backward()
        if mode != "ghost":
            for parameter in trainable(model) if count > 1 else []:
                parameter.grad_sample = parameter.grad_sample.unflatten(0, (records, count)).mean(1)
            optimizer.clip_and_accumulate()

    return clipped_sum


def compare(count, our_records, their_records, modes, repeats):
    def batch(records):
        return torch.rand(records, count, 3, 32, 32, device=DEVICE), torch.randint(10, (records,), device=DEVICE)

    seconds = per_record(ours(*batch(our_records)), our_records, repeats)
    peers = {mode: per_record(opacus(*batch(their_records), mode), their_records, repeats) for mode in modes}
    listed = ", ".join(f"Opacus {mode} {1000 * value:.1f} ms" for mode, value in peers.items())
    ratio = min(peers.values()) / seconds
    print(f"{count} views, per record: paper_repro {1000 * seconds:.1f} ms, {listed}; ratio {ratio:.1f}")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--views", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    compare(1, 64, 64, ("hooks", "ghost", "expanded weights"), args.repeats)
    # Ghost clipping cannot average over views. Hooks hold 45 MB for each view, which limits their batch.
    speedup = compare(args.views, 16, 8 if DEVICE.type == "cuda" else 1, ("hooks",), args.repeats)
    print(f"speedup: {speedup:.1f}")


if __name__ == "__main__":
    main()
