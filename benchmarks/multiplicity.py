"""Time clipped ResNet-18 gradients per record beside Opacus and `torch.func.vmap`: with 50 views, and with one."""

import argparse
import time
import warnings

import torch
import torchvision
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from paper_repro.training.backbones import resnet18
from paper_repro.training.clipping import Clipper, trainable
from paper_repro.training.independence import choose_device, freeze

DEVICE = choose_device()


def network():
    return freeze(resnet18(10, pretrained=False)).to(DEVICE)


def peer_network():
    """The same layers from torchvision, whose plain memory layout Opacus needs."""
    return freeze(torchvision.models.resnet18(num_classes=10)).to(DEVICE)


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
    model, (records, count) = peer_network(), views.shape[:2]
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


def vmap(views, labels):
    """One gradient of the mean loss for each record, so views cost it no extra gradients."""
    model = peer_network()
    weights = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}

    def loss(weights, record, label):
        return nn.functional.cross_entropy(
            torch.func.functional_call(model, weights, record), label.expand(len(record))
        )

    def clipped_sum():
        gradients = [
            g.flatten(1) for g in torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, views, labels).values()
        ]
        factors = torch.stack([g.norm(dim=1) for g in gradients]).norm(dim=0).clamp_min(1).reciprocal()
        return [factors @ g for g in gradients]

    return clipped_sum


def compare(count, our_records, their_records, repeats):
    """Seconds per record, for us and for each peer."""

    def batch(records):
        return torch.rand(records, count, 3, 32, 32, device=DEVICE), torch.randint(10, (records,), device=DEVICE)

    # Ghost clipping cannot average over views. Hooks hold 45 MB for each view, which limits their batch.
    modes = ("hooks", "ghost", "expanded weights") if count == 1 else ("hooks",)
    peers = {
        f"Opacus {mode}": per_record(opacus(*batch(their_records), mode), their_records, repeats) for mode in modes
    }
    peers["vmap"] = min(per_record(vmap(*batch(records)), records, repeats) for records in (4, min(our_records, 16)))
    return per_record(ours(*batch(our_records)), our_records, repeats), peers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--views", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    for count, records in ((1, (64, 64)), (args.views, (16, 8 if DEVICE.type == "cuda" else 1))):
        seconds, peers = compare(count, *records, args.repeats)
        listed = ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in {"paper_repro": seconds, **peers}.items())
        print(f"{count} views, per record: {listed}; speedup {min(peers.values()) / seconds:.1f}")


if __name__ == "__main__":
    main()
