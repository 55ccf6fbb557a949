"""What the accountant assumes of the trainers."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.functional import cross_entropy

from paper_repro import DPA, DPSGD, GaussianSmoothing, compose
from paper_repro.training import heads, networks
from paper_repro.training.backbones import resnet18
from paper_repro.training.clipping import Clipper, add_by_layer, trainable
from paper_repro.training.data import make_data
from paper_repro.training.ensembles import Ensemble
from paper_repro.training.heads import LinearHead
from paper_repro.training.independence import freeze
from paper_repro.training.networks import PartitionNetwork, PrivateNetwork, augment
from paper_repro.training.partitions import RidgeHead
from paper_repro.training.tasks import BLOCK, Purpose, Task, stream

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def linear():
    layer = nn.Linear(64, 10)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def weights(learner, x, y, mechanism, device="cpu", models=(0,)):
    """Each model's parameters after training, as one row."""
    x = x.reshape(len(x), -1)
    tasks = [Task(x, y, 10, stream(0, Purpose.MODEL, model), torch.device(device)) for model in models]
    predictors = next(learner.train(tasks, mechanism, [mechanism.steps]))
    if isinstance(learner, LinearHead):
        trained = predictors[0].func.__self__
        return torch.cat([trained.weight.flatten(1), trained.bias.flatten(1)], 1).cpu()
    return torch.cat([p.detach().flatten() for p in predictors[0].args[0].parameters()])[None].cpu()


LEARNERS = [
    LinearHead(learning_rate=1, batch_size=10, clip_norm=0.5, centring_steps=0),
    PrivateNetwork(linear, learning_rate=1, batch_size=10, clip_norm=0.5, views=3),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("learner", LEARNERS, ids=["head", "network"])
class TestDPSGD:
    def test_one_record_moves_a_step_by_the_clip_norm_over_a_fixed_divisor(self, learner, device, digits):
        mechanism = DPSGD(sampling_rate=1, noise_multiplier=1, steps=1)
        x, y = digits.x_train[:31].copy(), digits.y_train[:31]
        x[30] *= 1000
        before, after = (weights(learner, x[:n], y[:n], mechanism, device) for n in (30, 31))
        assert (after - before).norm() == pytest.approx(0.5 / 10, rel=1e-4)

    def test_empty_batches_still_get_all_their_noise(self, learner, device, digits):
        mechanism = DPSGD(sampling_rate=1e-12, noise_multiplier=3, steps=100)
        trained = weights(learner, digits.x_train[:5], digits.y_train[:5], mechanism, device)
        assert trained.std() == pytest.approx(3 * 0.5 * 100**0.5 / 10, rel=0.08)


def test_a_network_with_noise_and_views_keeps_the_same_bound(digits):
    learner = PrivateNetwork(linear, learning_rate=1, batch_size=1, clip_norm=0.01, views=50, shift=2, flip=True)
    clipper = Clipper(linear(), (1, 8, 8), 0.01)
    task = Task(digits.x_train, digits.y_train, 10, stream(0, Purpose.MODEL, 0), noise=GaussianSmoothing(sigma=0.5))
    learner.step(clipper, task, np.array([3]), clipper.zeros())
    assert torch.cat([p.flatten() for p in clipper.model.parameters()]).norm().item() == pytest.approx(0.01, rel=1e-4)


def test_the_centring_steps_are_clipped_noisy_and_counted(digits, monkeypatch):
    x, y = 1000 * digits.x_train[:1].reshape(1, -1), digits.y_train[:1]
    task = Task(x, y, 10, stream(0, Purpose.MODEL, 0))
    noise = torch.zeros(1, 10, 65)
    noise[0, 0, -1] = 100  # a known count, so that the released sum can be read back
    centre = LinearHead(clip_norm=0.5)._centre(heads._Table([task]), iter([(torch.tensor([[0, -1]]), noise)]))
    assert 0.49 < (centre.norm() * (100 + 0.5 / 2**0.5)) * 2**0.5 <= 0.5

    drawn, real = [], heads._batches
    monkeypatch.setattr(heads, "_batches", lambda *args: (drawn.append(1) or batch for batch in real(*args)))
    weights(LinearHead(centring_steps=7), x, y, DPSGD(sampling_rate=0.5, noise_multiplier=1, steps=50))
    assert len(drawn) == 50


def test_models_share_neither_batches_nor_noise_and_no_batch_is_cut(digits):
    tasks = [Task(digits.x_train, digits.y_train, 10, stream(0, Purpose.MODEL, model)) for model in range(4)]
    batches = heads._batches(tasks, 0.1, (10, 65), 1.0)
    drawn = [(chosen.clone(), noise.clone()) for _, (chosen, noise) in zip(range(10 * BLOCK), batches)]
    sizes = torch.stack([(chosen >= 0).sum(1) for chosen, _ in drawn]).float()
    assert sizes.mean() == pytest.approx(150, rel=0.01) and sizes.var() == pytest.approx(135, rel=0.15)
    assert (sizes.T.corrcoef() - torch.eye(4)).abs().max() < 0.2
    noise = torch.cat([noise.flatten(1) for _, noise in drawn], 1)
    assert (noise.cov() - torch.eye(4)).abs().max() < 0.02


def test_a_model_does_not_depend_on_its_group(digits):
    mechanism, x, y = DPSGD(sampling_rate=0.05, noise_multiplier=2, steps=50), digits.x_train, digits.y_train
    together, alone = (
        weights(LinearHead(), x, y, mechanism, models=(0, 1, 2)),
        weights(LinearHead(), x, y, mechanism, models=(2,)),
    )
    torch.testing.assert_close(together[2:], alone)


def test_the_mechanism_does_not_follow_the_data(tmp_path, digits):
    from paper_repro.settings import experiments, read_settings
    from paper_repro.training.experiments import build_run

    sections, kept = read_settings(), digits.y_train < 9
    np.savez(
        tmp_path / "few.npz",
        x_train=digits.x_train[kept],
        y_train=digits.y_train[kept],
        x_test=digits.x_test,
        y_test=digits.y_test,
    )
    (settings,) = experiments(sections, "smoke", ["mnist-dpsgd"])
    full, few = (
        build_run({**settings, "source": source}, {**sections["run"], "out": tmp_path}).ensemble
        for source in ("digits", str(tmp_path / "few.npz"))
    )
    assert (full.mechanism, full.learner, full.data.classes) == (few.mechanism, few.learner, few.data.classes)


@pytest.mark.parametrize("device", DEVICES)
def test_a_resnet_step_with_views_equals_opacus_and_a_plain_loop(device, monkeypatch):
    torch.manual_seed(0)
    model = resnet18(10, pretrained=False).to(device)
    nn.init.normal_(model[2].weight, std=0.1)
    x, y, views, rate = torch.rand(3, 3, 32, 32).numpy(), np.array([1, 7, 3]), 2, 0.5
    shown = []
    monkeypatch.setattr(networks, "augment", lambda *args: shown.append(augment(*args)) or shown[-1])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    ours, plain, reference = (freeze(deepcopy(model)) for _ in range(3))
    clipper = Clipper(ours, x.shape[1:], clip_norm=0.7, micro_batch=4)
    assert clipper.add is add_by_layer
    noise = [1e-4 * torch.randn_like(total) for total in clipper.zeros()]
    task = Task(x, y, 10, stream(0, Purpose.MODEL, 0), torch.device(device))
    learner = PrivateNetwork(None, learning_rate=rate, batch_size=4, views=views, shift=3, flip=True)
    learner.step(clipper, task, np.arange(3), [n.clone() for n in noise])
    batch, labels = torch.cat(shown), task.tensor(y)

    totals = [n.clone() for n in noise]
    for record, label in zip(batch, labels):
        per_view = [
            torch.autograd.grad(cross_entropy(plain(view[None]), label[None]), trainable(plain)) for view in record
        ]
        mean = [torch.stack(gradients).mean(0) for gradients in zip(*per_view)]
        norm = torch.stack([g.square().sum() for g in mean]).sum().sqrt()
        totals = [total + g * min(1, 0.7 / norm) for total, g in zip(totals, mean)]

    for layer in reference.modules():
        layer.inplace = False
        layer.training = isinstance(layer, (nn.Conv2d, nn.Linear))
        if hasattr(layer, "downsample"):  # Opacus's hooks do not allow the blocks' in-place additions
            layer.bn2.register_forward_hook(lambda layer, inputs, output: output.clone())
    reference[0].register_forward_hook(lambda layer, inputs, output: output.contiguous())  # nor channels-last inputs
    optimizer = DPOptimizer(
        torch.optim.SGD(trainable(reference), rate), noise_multiplier=0, max_grad_norm=0.7, expected_batch_size=4
    )
    wrapped = GradSampleModule(reference, loss_reduction="sum", strict=False)
    cross_entropy(
        wrapped(batch.flatten(0, 1).requires_grad_()), labels.repeat_interleave(views), reduction="sum"
    ).backward()
    for parameter in trainable(reference):
        parameter.grad_sample = parameter.grad_sample.unflatten(0, (3, views)).mean(1)
    optimizer.step()

    for start, new, opacus, total, n in zip(trainable(plain), trainable(ours), trainable(reference), totals, noise):
        torch.testing.assert_close(new, start - rate / 4 * total, atol=2e-7, rtol=1e-5)
        torch.testing.assert_close(new, opacus - rate / 4 * n, atol=2e-7, rtol=1e-5)
    assert all(torch.equal(a, b) for a, b in zip(ours.buffers(), model.buffers()))


@pytest.mark.parametrize("device", DEVICES)
def test_mixed_precision_clips_in_float32(device):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)).to(device)
    clipper, views = Clipper(model, (1, 8, 8), 0.01, mixed=True), torch.rand(1, 5, 1, 8, 8, device=device)
    sums = clipper.zeros()
    clipper(torch.tensor([3], device=device), 5, views.__getitem__, sums)
    assert {total.dtype for total in sums} == {torch.float32}
    assert torch.cat([total.flatten() for total in sums]).norm().item() == pytest.approx(0.01, rel=1e-5)


def test_a_record_that_overflows_adds_nothing():
    clipper, views = Clipper(linear(), (64,)), torch.rand(3, 1, 64)
    views[2] = 1e38
    with_it, without = clipper.zeros(), clipper.zeros()
    clipper(torch.arange(3), 1, views.__getitem__, with_it)
    clipper(torch.arange(2), 1, views[:2].__getitem__, without)
    torch.testing.assert_close(with_it, without)


def batch_norm_network():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(144, 10)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "learner", [RidgeHead(), PartitionNetwork(batch_norm_network, max_epochs=3)], ids=["ridge", "network"]
)
def test_dpa_ignores_order_and_one_record_changes_one_model(learner, device, digits):
    def votes(x, y):
        mechanism = compose(DPA(partitions=4), GaussianSmoothing(sigma=0.3))
        ensemble = Ensemble(make_data((x, y), digits.x_test, 10), mechanism, learner, device=device)
        return np.array([ensemble.vote(range(model, model + 1)) for model in range(4)])

    x, y = digits.x_train[:120], digits.y_train[:120]
    before = votes(x, y)
    assert np.array_equal(votes(x[::-1], y[::-1]), before)
    assert (votes(x[1:], y[1:]) != before).any((1, 2, 3)).sum() == 1


def test_partitions_are_the_same_in_every_release():
    from paper_repro.training.partitions import assign

    data = make_data((np.arange(6.0)[:, None], np.arange(6) % 2), [[0.0]], 2)
    assert [members.tolist() for members in assign(data, 3)] == [[1, 0, 3], [5, 2], [4]]


def test_noise_is_added_in_pixel_space_before_the_features(digits):
    seen = []

    def features(batch):
        seen.append(batch)
        return batch.repeat(1, 3, 1, 1)

    grey = make_data((digits.x_train[:64], digits.y_train[:64]), np.full((64, 8, 8), 255, np.uint8), 10)
    Ensemble(grey, compose(DPA(partitions=1), GaussianSmoothing(sigma=0.25)), RidgeHead(), features, device="cpu").vote(
        range(1)
    )
    assert seen[-1].shape == (64, 1, 8, 8)
    assert seen[-1].mean() == pytest.approx(1, abs=0.02) and seen[-1].std() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("learner", [LinearHead(), PrivateNetwork(linear, views=5)], ids=["head", "network"])
def test_input_noise_is_drawn_once_per_record_and_afresh_per_model(learner, digits):
    training = DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=5, input_sigma=0.2)
    ensemble = Ensemble(digits, compose(training, GaussianSmoothing(sigma=0.2)), learner)
    tasks = [ensemble.task(model) for model in (0, 1)]
    noise = np.array([task.x.ravel() - digits.x_train.ravel() for task in tasks])
    np.testing.assert_allclose(np.cov(noise), 0.04 * np.eye(2), atol=1e-3)
    assert tasks[0].noise is None and np.array_equal(tasks[0].y, digits.y_train)


def test_cuda_is_chosen_when_present(monkeypatch):
    from paper_repro.training.independence import choose_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device().type == "cuda" and choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("device", DEVICES)
def test_heads_learn_on_built_in_features_and_repeat_exactly(device, digits):
    from paper_repro.training.features import Strokes

    mechanism = DPSGD(sampling_rate=0.08, noise_multiplier=1, steps=200)
    first, second = (
        Ensemble(digits, mechanism, LinearHead(), Strokes(), models=4, device=device).vote(range(4)) for _ in range(2)
    )
    assert np.array_equal(first, second) and (first[0].argmax(1) == digits.y_test).mean() > 0.7


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_torchvision_datasets_are_read(name, monkeypatch):
    from types import SimpleNamespace

    import torchvision

    from paper_repro.training.data import load_data

    images = torch.zeros(4, 28, 28, dtype=torch.uint8) if name == "mnist" else np.zeros((4, 32, 32, 3), np.uint8)
    monkeypatch.setattr(
        torchvision.datasets,
        name.upper(),
        lambda root, train, download: SimpleNamespace(data=images, targets=[0, 1, 2, 9]),
    )
    assert load_data(name).x_train.shape == {"mnist": (4, 1, 28, 28), "cifar10": (4, 3, 32, 32)}[name]
