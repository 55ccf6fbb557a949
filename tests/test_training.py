"""What the accountant assumes of the trainers."""

from copy import deepcopy
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy.stats import binom, kstest
from torch import nn
from torch.nn.functional import cross_entropy

from paper_repro import DPA, DPSGD, CertifiedClassifier, GaussianSmoothing, compose, in_this_process, train_and_vote
from paper_repro.common.randomness import one_thread
from paper_repro.data.inputs import Arrays
from paper_repro.data.records import as_records
from paper_repro.ensemble import recipes
from paper_repro.ensemble.jobs import prepare
from paper_repro.experiments.datasets import load_source
from paper_repro.training import heads, networks
from paper_repro.training.backbones import resnet18
from paper_repro.training.batches import BLOCK
from paper_repro.training.clipping import Clipper, add_by_layer, trainable
from paper_repro.training.directions import whole_vectors
from paper_repro.training.heads import LinearHead
from paper_repro.training.independence import freeze
from paper_repro.training.learners import Task
from paper_repro.training.networks import PrivateNetwork, augment

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)
DEVICES, CLASSES, CPU = ["cpu", CUDA], tuple(range(10)), torch.device("cpu")
pytestmark = pytest.mark.usefixtures("here")


def make_recipe(mechanism, records, **options):
    return recipes.make_recipe(recipes.Options(mechanism, **options), records)


def linear():
    layer = nn.Linear(64, 10)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), layer)


def weights(learner, x, y, mechanism, device="cpu", models=(0,), **task):
    """Each model's parameters after training, as one row."""
    x = Arrays(x.reshape(len(x), -1))
    with one_thread():
        trained = [
            next(learner.train(Task(x, y, CLASSES, 0, model, device, stops=[mechanism], **task))) for model in models
        ]
    if isinstance(learner, LinearHead):
        return torch.tensor(
            np.array([np.append(head.weight / learner.feature_scale, head.bias) for head in trained])
        ).float()
    return torch.cat([p.detach().flatten() for p in trained[0].module.parameters()])[None]


LEARNERS = [
    LinearHead(learning_rate=1, clip_norm=0.5, centring_steps=0),
    PrivateNetwork(linear, learning_rate=1, clip_norm=0.5, views=3),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("learner", LEARNERS, ids=["head", "network"])
class TestDPSGD:
    def test_one_record_moves_a_step_by_the_clip_norm_over_a_fixed_divisor(self, learner, device, digits):
        mechanism = DPSGD(sampling_rate=1, noise_multiplier=1, steps=1, batch_size=10)
        x, y = digits[0][:31].copy(), digits[1][:31]
        x[30] *= 1000
        before, after = (weights(learner, x[:n], y[:n], mechanism, device) for n in (30, 31))
        assert (after - before).norm() == pytest.approx(0.5 / 10, rel=1e-4)

    @pytest.mark.parametrize("value", [1e-300, 1e30, 1e300])
    def test_an_extreme_record_moves_it_no_further(self, learner, device, digits, value):
        mechanism = DPSGD(sampling_rate=1, noise_multiplier=1, steps=1, batch_size=10)
        x, y = digits[0][:31].astype(float), digits[1][:31]
        x[30] = value
        before, after = (weights(learner, x[:n], y[:n], mechanism, device) for n in (30, 31))
        assert (after - before).norm() <= 0.5 / 10 * (1 + 1e-4)

    def test_empty_batches_still_get_all_their_noise(self, learner, device, digits):
        mechanism = DPSGD(sampling_rate=1e-12, noise_multiplier=3, steps=100, batch_size=10)
        trained = weights(learner, digits[0][:5], digits[1][:5], mechanism, device)
        assert trained.std() == pytest.approx(3 * 0.5 * 100**0.5 / 10, rel=0.08)

    def test_the_default_rate_falls_as_the_noise_grows(self, learner, device, digits):
        loud = (DPSGD(sampling_rate=1e-12, noise_multiplier=sigma, steps=900, batch_size=100) for sigma in (10, 30))
        drifts = [weights(replace(learner, learning_rate=None), *digits, mechanism, device).std() for mechanism in loud]
        assert drifts[0] == pytest.approx(drifts[1], rel=0.25)


def test_a_network_with_noise_and_views_keeps_the_same_bound(digits):
    learner = PrivateNetwork(linear, clip_norm=0.01, views=50, shift=2, flip=True)
    clipper = Clipper(linear(), (1, 8, 8), 0.01)
    task, sums = Task(Arrays(digits[0]), digits[1], CLASSES, noise=GaussianSmoothing(sigma=0.5)), clipper.zeros()
    networks.add_gradients(learner, clipper, task, np.array([3]), task.rng, sums)
    assert torch.cat([total.flatten() for total in sums]).norm().item() == pytest.approx(0.01, rel=1e-4)


def test_the_centring_steps_are_clipped_and_counted(digits, monkeypatch):
    x, y = 1000 * digits[0][:1].reshape(1, -1), digits[1][:1]
    noise = np.zeros((10, 65))
    noise[0, -1] = 100  # a known count, so that the released sum can be read back
    centre, _ = heads._centre(whole_vectors(Arrays(x)), iter([(np.array([0]), noise)]), 0.5, 1)
    assert 0.49 < np.linalg.norm(centre) * (100 + 0.5 / 2**0.5) * 2**0.5 <= 0.5

    drawn, real = [], heads._draws
    monkeypatch.setattr(heads, "_draws", lambda *args: (drawn.append(1) or batch for batch in real(*args)))
    weights(LinearHead(centring_steps=7), x, y, DPSGD(sampling_rate=0.5, noise_multiplier=1, steps=50))
    assert len(drawn) == 50


def test_the_centre_has_all_its_noise(digits, monkeypatch):
    """400 equal records in 4 full batches: both the sum and the count are known."""
    centres, real = [], heads._centre
    monkeypatch.setattr(heads, "_centre", lambda *args: centres.append(real(*args)) or centres[-1])
    x, mechanism = np.tile(np.eye(1, 64), (400, 1)), DPSGD(sampling_rate=1, noise_multiplier=3, steps=20)
    weights(LinearHead(clip_norm=0.5), x, np.zeros(400, int), mechanism, models=range(8))
    expected = pytest.approx(3 * 4**0.5 / (4 * 400 / 2**0.5), rel=0.1)
    assert np.std([centre[1:] for centre, _ in centres]) == expected and centres[0][1] == expected


def test_models_share_neither_batches_nor_noise_and_no_batch_is_cut(digits):
    tasks = [Task(Arrays(digits[0][:1500]), digits[1][:1500], CLASSES, index=model) for model in range(4)]
    drawn = [[(batch, noise.copy()) for batch, noise in islice(heads._draws(t, 0.1, 1.0), 10 * BLOCK)] for t in tasks]
    sizes = np.array([[len(batch) for batch, _ in steps] for steps in drawn])
    assert sizes.mean() == pytest.approx(150, rel=0.01) and sizes.var() == pytest.approx(135, rel=0.15)
    assert np.abs(np.corrcoef(sizes) - np.eye(4)).max() < 0.2
    for part in (0, 1):
        assert len({step[part].tobytes() for step in drawn[0]}) == 10 * BLOCK
    noise = np.array([[noise for _, noise in steps] for steps in drawn]).reshape(4, -1)
    assert np.abs(np.cov(noise) - np.eye(4)).max() < 0.02


def test_a_network_gets_one_fresh_poisson_batch_for_each_step(digits, monkeypatch):
    batches = []
    monkeypatch.setattr(networks, "add_gradients", lambda self, clipper, task, batch, *_: batches.append(batch))
    for model in (0, 1):
        mechanism = DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=200)
        weights(PrivateNetwork(linear), digits[0][:500], digits[1][:500], mechanism, models=[model])
    assert len({batch.tobytes() for batch in batches}) == len(batches) == 400
    assert np.var([len(batch) for batch in batches]) == pytest.approx(binom.var(500, 0.1), rel=0.2)
    assert np.bincount(np.concatenate(batches)).var() == pytest.approx(binom.var(400, 0.1), rel=0.2)


def test_the_trainer_is_the_mechanism_that_is_accounted_for():
    """With a linear loss, the weight is a binomial number of clipped gradients plus the steps' noise."""

    class Toy(nn.Module):
        def __init__(self):
            super().__init__()
            self.theta = nn.Parameter(torch.zeros(()))

        def forward(self, z):
            return torch.cat([z * self.theta - 1e4, *[0 * z] * 9], 1)

    mechanism, rng = DPSGD(sampling_rate=0.25, noise_multiplier=1.5, steps=3, batch_size=1), np.random.default_rng(0)
    x, y, learner = np.full((12, 1), 5.0), np.zeros(12, int), PrivateNetwork(Toy, learning_rate=1.0)
    thetas = [weights(learner, x, y, mechanism, models=[model]).item() for model in range(200)]
    simulated = rng.binomial(36, 0.25, 10**4) + rng.normal(0, 1.5 * 3**0.5, 10**4)
    assert kstest(thetas, simulated).pvalue > 0.01 > kstest(thetas, simulated * 1.3).pvalue


def test_a_short_noisy_run_keeps_a_rate_at_which_it_can_learn(digits):
    mechanism = DPSGD(sampling_rate=1e-12, noise_multiplier=100, steps=400, batch_size=100)
    trained = weights(LinearHead(centring_steps=0), *digits, mechanism)
    assert trained.std() == pytest.approx(100 * 400**0.5 / 100 / (65**0.5 * (400 / 380 + 1 / 10)), rel=0.1)


def test_the_default_rate_grows_where_the_features_are_close_together(digits):
    mechanism, (x, y) = DPSGD(sampling_rate=0.1, noise_multiplier=0.5, steps=200, batch_size=180), digits
    spread, close = (weights(LinearHead(), x + offset, y, mechanism)[0, :640].norm() for offset in (0, 3))
    assert close > 2 * spread


@pytest.mark.parametrize("noisy", [True, False])
def test_only_records_with_noise_are_denoised(digits, noisy):
    from paper_repro.training.backbones import DinoFeatures

    mechanism, records = (
        compose(DPA(partitions=1), GaussianSmoothing(sigma=0.2)),
        as_records(*digits, 10).rows(slice(3)),
    )
    recipes = (
        make_recipe(
            mechanism, records, features=DinoFeatures(patches=1, denoise=level, pretrained=False), noisy_training=noisy
        )
        for level in (0, 0.2)
    )
    plain, denoising = (prepare(recipe, records) for recipe in recipes)
    assert np.array_equal(plain.x.data, denoising.x.data) != noisy and denoising.recipe.encoder.extractors[0].denoise


def test_a_setting_called_denoise_in_a_users_extractor_is_left_alone(digits):
    class Mine:
        separate, batch, denoise = True, 4, 2.0

        def __call__(self, images):
            return self.denoise * images.flatten(1)

    mechanism, records = compose(DPA(partitions=1), GaussianSmoothing(sigma=0.2)), as_records(*digits, 10)
    fitting = prepare(make_recipe(mechanism, records, features=Mine(), noisy_training=False), records)
    assert np.array_equal(fitting.x.data, 2 * digits[0][records.order].reshape(len(records), -1))


def test_a_model_does_not_depend_on_its_group(digits):
    mechanism = DPSGD(sampling_rate=0.05, noise_multiplier=2, steps=50)
    together, alone = (weights(LinearHead(), *digits, mechanism, models=models) for models in ((0, 1, 2), (2,)))
    torch.testing.assert_close(together[2:], alone)


def test_a_private_network_resumes_from_its_last_checkpoint(digits, tmp_path, monkeypatch):
    mechanism, learner = DPSGD(sampling_rate=0.02, noise_multiplier=1, steps=50), PrivateNetwork(batch_norm_network)
    steps, real = [], PrivateNetwork.step

    def counted(*args):
        steps.append(1)
        if len(steps) == 40:
            raise KeyboardInterrupt
        real(*args)

    def run(**folder):
        options = {"mechanism": mechanism, "classes": 10, "model": learner, "models": 1, "checkpoints": [20], "seed": 0}
        return train_and_vote(digits, digits[0], **options, **folder).counts

    undisturbed = run()
    monkeypatch.setattr(networks, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(PrivateNetwork, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        run(folder=tmp_path)
    assert np.array_equal(run(folder=tmp_path), undisturbed) and len(steps) == 51
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_mechanism_does_not_follow_the_data(tmp_path, digits):
    from paper_repro.experiments.definitions import choose
    from paper_repro.experiments.settings import read_settings

    settings, (x, y) = read_settings(), digits
    np.savez(tmp_path / "few.npz", x_train=x[y < 9], y_train=y[y < 9], x_test=x, y_test=y)
    full, few = (
        choose(settings, "smoke", ["mnist-dpsgd"], sources={"digits": source})[0].run(settings.sections["run"]).recipe
        for source in ("digits", str(tmp_path / "few.npz"))
    )
    assert repr((full.defence, full.learner, full.classes)) == repr((few.defence, few.learner, few.classes))


@pytest.mark.parametrize("device", DEVICES)
@in_this_process()
@one_thread()
def test_a_resnet_step_with_views_equals_opacus_and_a_plain_loop(device, monkeypatch):
    torch.manual_seed(0)
    model = resnet18(10, pretrained=False).to(device)
    nn.init.normal_(model[2].weight, std=0.1)
    x, y, views, rate = torch.rand(3, 3, 32, 32).numpy(), np.array([1, 7, 3]), 2, 0.5
    shown = []
    monkeypatch.setattr(networks, "augment", lambda *args: shown.append(augment(*args)) or shown[-1])

    ours, plain, reference = (freeze(deepcopy(model)) for _ in range(3))
    clipper = Clipper(ours, x.shape[1:], clip_norm=0.7, micro_batch=4)
    assert clipper.add is add_by_layer
    noise = [1e-4 * torch.randn_like(total) for total in clipper.zeros()]
    flat = (n.as_strided((n.numel(),), (1,)) for n in noise)
    monkeypatch.setattr(networks, "noise_source", lambda *_: lambda out, deviation: out.copy_(next(flat)))
    task, mechanism = Task(Arrays(x), y, CLASSES), DPSGD(sampling_rate=1, noise_multiplier=1, steps=1, batch_size=4)
    learner = PrivateNetwork(None, learning_rate=rate, views=views, shift=3, flip=True)
    learner.step(clipper, task, mechanism, np.arange(3), task.rng, clipper.zeros())
    batch, labels = torch.cat(shown), torch.tensor(y, device=device)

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
@pytest.mark.parametrize("mixed", [False, True])
@in_this_process()
@one_thread()
def test_the_size_of_a_batch_does_not_move_its_other_records(mixed, device):
    torch.manual_seed(0)
    count = 20 if device == "cuda" else 1
    model, views = resnet18(10, pretrained=False).to(device), torch.rand(33, count, 1, 28, 28).to(device)
    nn.init.normal_(model[2].weight, std=0.05)
    clipper, y, hashes = (
        Clipper(model, (1, 28, 28), 1.0, 32 * count, mixed),
        torch.randint(10, (33,)).to(device),
        np.arange(33),
    )

    def total(part):
        clipper(y[part], count, views[part].__getitem__, sums := clipper.zeros(), hashes[part].astype(np.uint64))
        return torch.cat([each.flatten() for each in sums]).double()

    assert (total(slice(None)) - total(slice(1, None)) - total(slice(1))).norm() < 2e-5


def test_a_trial_on_a_gpu_scales_up_to_the_whole_run(monkeypatch):
    monkeypatch.setattr(networks, "choose_device", torch.device)
    whole = DPSGD(sampling_rate=0.002, noise_multiplier=3, steps=6000)
    _, short, records, larger = PrivateNetwork(None, views=50).miniature(whole, 60_000, "cuda")
    assert records == 120 and short.steps * larger == 6000
    learner, _, records, larger = networks.PartitionNetwork(None).miniature(None, 3000, "cuda")
    assert learner.max_epochs * records * larger == pytest.approx(400 * 3000)


def test_batch_norm_statistics_stay_frozen_under_dpsgd(digits):
    task = Task(Arrays(digits[0]), digits[1], CLASSES, stops=[DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=3)])
    (model,) = PrivateNetwork(batch_norm_network).train(task)
    torch.testing.assert_close(model.module[1].state_dict(), nn.BatchNorm2d(4).state_dict())


def test_partitions_are_the_same_in_every_release():
    records = as_records(np.arange(6.0)[:, None], np.arange(6) % 2, 2)
    tasks = prepare(make_recipe(DPA(partitions=3), records), records).tasks(range(3))
    assert [task.x.data.ravel().tolist() for task in tasks] == [[1, 0, 3], [5, 2], [4]]


def test_empty_partitions_spread_their_votes_and_a_lone_class_votes_for_itself(digits):
    counts = train_and_vote((digits[0][:1], [7]), digits[0][:1], classes=10, mechanism=DPA(partitions=100)).counts[0]
    assert counts.sum() == 100 and counts.min() >= 9 and counts[7] >= 10


@pytest.mark.parametrize("photos", [False, True])
def test_noise_is_added_in_pixel_space_before_resizing_and_copying_channels(digits, photos):
    from PIL import Image

    seen, white = [], np.full((64, 16, 16), 255, np.uint8)
    mechanism = compose(DPA(partitions=1), GaussianSmoothing(sigma=0.25))
    inputs = list(map(Image.fromarray, white)) if photos else white

    def shown(size):
        options = {"features": lambda batch: seen.append(batch) or batch, "image_size": size, "draws": 1}
        classifier = CertifiedClassifier(mechanism, 2, **options, seed=0).fit(inputs, np.arange(64) % 2)
        seen.clear()
        classifier.vote(inputs)
        return torch.cat(seen)

    same, smaller = shown(16), shown(4)
    assert same.shape[1:] == (3, 16, 16) and same[:, 0].equal(same[:, 1]) and smaller.std() < 0.1
    assert same.mean() == pytest.approx(1, abs=0.02) and same.std() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("learner", [LinearHead(), PrivateNetwork(linear, views=5)], ids=["head", "network"])
def test_input_noise_is_drawn_once_per_record_and_afresh_per_model(learner, digits):
    training, records = DPSGD(sampling_rate=0.1, noise_multiplier=1, steps=5, input_sigma=0.2), as_records(*digits, 10)
    recipe = make_recipe(compose(training, GaussianSmoothing(sigma=0.2)), records, model=learner, seed=0)
    tasks = list(prepare(recipe, records).tasks(range(2)))
    noise = np.array([task.x.data.ravel() - digits[0][records.order].ravel() for task in tasks])
    np.testing.assert_allclose(np.cov(noise), 0.04 * np.eye(2), atol=1e-3)
    assert tasks[0].noise is None and np.array_equal(tasks[0].y, digits[1][records.order])


@pytest.mark.parametrize("device", DEVICES)
def test_heads_learn_on_built_in_features_and_repeat_exactly(device, digits):
    from paper_repro.training.features import Strokes

    options = {"mechanism": DPSGD(sampling_rate=0.08, noise_multiplier=1, steps=200), "models": 4, "device": device}
    first, second = (
        train_and_vote(*load_source("digits"), classes=10, features=Strokes(), seed=0, **options) for _ in range(2)
    )
    assert np.array_equal(first.counts, second.counts) and first.accuracy() > 0.7


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_torchvision_datasets_are_read(name, monkeypatch):
    from types import SimpleNamespace

    import torchvision

    images = torch.zeros(4, 28, 28, dtype=torch.uint8) if name == "mnist" else np.zeros((4, 32, 32, 3), np.uint8)
    monkeypatch.setattr(
        torchvision.datasets,
        name.upper(),
        lambda root, train, download: SimpleNamespace(data=images, targets=[0, 1, 2, 9]),
    )
    assert load_source(name)[0].x.data.shape == {"mnist": (4, 1, 28, 28), "cifar10": (4, 3, 32, 32)}[name]
