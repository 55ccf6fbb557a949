"""Whatever can be slow has a meter, the bar shows it while the work is still going on, and it can be turned off."""

import io
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from joblib.externals.loky import get_reusable_executor
from PIL import Image
from saved_cases import FEW, IMAGES, LABELS, NOISE, PRIVATE, network
from torch.utils.data import TensorDataset

from paper_repro import DPA, CertifiedClassifier, Neighbours, compose, nest, paper_figure, plan, train_and_vote
from paper_repro.common import progress
from paper_repro.figures import gallery
from paper_repro.tables import certify_in_pieces
from paper_repro.training import workers
from paper_repro.training.networks import PartitionNetwork
from paper_repro.training.partitions import RidgeHead


@pytest.fixture
def meters(monkeypatch):
    """A function that gives the last state of every meter so far."""
    made, real = [], progress.Meter
    monkeypatch.setattr(progress, "Meter", lambda *args: made.append(real(*args)) or made[-1])
    return lambda: set(map(str, made))


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "TICK", 0.01)


CASES = {
    "private network": (PRIVATE, {"model": network, "models": 1}, {"steps 6/6", "ensemble 1/1"}),
    "partition network": (FEW, {"model": PartitionNetwork(network, max_epochs=2)}, {"epochs 2/2", "trying the model"}),
    "smoothed": (compose(FEW, NOISE), {"draws": 2}, {"features 126/126", "voting 756/756"}),
    "nested": (nest(FEW, NOISE), {"draws": 2}, {"voting 252/252"}),
    "neighbours": (Neighbours(k=5), {}, {"voting 126/126"}),
    "ridge": (FEW, {}, {"hashing 126/126", "voting 126/126", "saving 3/3", "loading 3/3", "reading saved models 3/3"}),
}


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_classifier_counts_all_its_work_and_can_be_silent(name, shown, meters, eager, capsys, tmp_path):
    mechanism, options, expected = CASES[name]
    classifier = CertifiedClassifier(mechanism, 3, **options, workers=1, progress=shown)
    for _ in range(2):
        classifier.fit(IMAGES, LABELS, folder=tmp_path).save(tmp_path)
    CertifiedClassifier.load(tmp_path, model=options.get("model"), progress=shown).certify(IMAGES)
    out, err = capsys.readouterr()
    assert expected <= meters() and out == ""
    assert (
        all(f"{bar}: " in err for bar in ("hashing", "ensemble", "saving", "loading", "voting")) if shown else not err
    )


@pytest.mark.parametrize("shown", [True, False])
def test_datasets_and_folders(shown, meters, eager, capsys, tmp_path):
    for i, image in enumerate(IMAGES[:12]):
        (folder := tmp_path / ("train", "test")[i > 8] / str(LABELS[i])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * image)).save(folder / f"{i}.png")
    train_and_vote(tmp_path, classes=[0, 1, 2], mechanism=FEW, progress=shown)
    dataset = TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS))
    train_and_vote(dataset, IMAGES, classes=3, mechanism=FEW, progress=shown)
    assert {"reading images 3/3", "hashing 9/9", "features 9/9", "reading the dataset 126/126"} <= meters()
    assert bool(capsys.readouterr().err) == shown


def test_commands_and_other_calls(cli, meters, monkeypatch):
    Path("a.csv").write_text("a,b,label\n" + "0,3,0\n3,0,1\n" * 5)
    assert cli("fit", "a.csv", "--classes", 2, "--partitions", 3, "--out", "model")[0] == 0
    Path("b.csv").write_text("a,b\n2,1\n0,3\n")
    assert cli("certify", "b.csv", "--partitions", 3)[0] == 0
    assert cli("merge", "mnist-dpa-100", "--out", "sum.npz")[0] == 0
    monkeypatch.setattr(gallery, "FIGURES", {"figure_02": gallery.FIGURES["figure_02"]})
    assert cli("figures")[0] == 0
    paper_figure(2)
    plan(dataset_size=500, radius=1, classes=2)
    certify_in_pieces([[2, 1]] * 9, DPA(partitions=3), cells=4)
    reading = {"reading a.csv 70/70", "reading columns 2/2", "reading b.csv 12/12", "merging 1/1", "writing 2/2"}
    drawing = {"computing figures 1/1", "drawing figure_02", "computing figure_02"}
    assert {*reading, *drawing, "planning", "points 9/9"} <= meters()


def test_a_run_shows_its_estimate_and_its_attacks(cli, meters):
    Path("settings.ini").write_text(
        "[smoke.mine]\nextends = digits, dpa-head\npartitions = 5\nfeatures = none\naimed = yes\ntest_points = 2\n"
    )
    status, _, err = cli("run", "mine", "--scale", "smoke", "--workers", 1)
    assert status == 0 and {"preparing mine", "timing mine", "mine 5/5", "attacks 2/2"} <= meters(), err


@dataclass(frozen=True, kw_only=True)
class Waiting(RidgeHead):
    """Stays at step 7 until the file `seen` exists."""

    seen: Path
    group = 1

    def train(self, tasks, stops):
        with progress.meter("steps", 9, done=7):
            for _ in range(3000):
                if self.seen.exists() or threading.Event().wait(0.02):
                    return super().train(tasks, stops)
        raise AssertionError("the bar never showed the step")


@pytest.mark.parametrize("processes", [1, 2])
def test_the_bar_shows_the_steps_of_a_model_that_has_not_finished(processes, eager, monkeypatch, tmp_path, request):
    class Screen(io.StringIO):
        def write(self, text):
            if "0/2" in text and "steps 7/9" in text:
                (tmp_path / "seen").touch()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    request.addfinalizer(lambda: get_reusable_executor(reuse=True).shutdown())  # later tests need another import path
    monkeypatch.setattr(workers, "WORTH_PROCESSES", 0)
    CertifiedClassifier(DPA(partitions=2), 3, model=Waiting(seen=tmp_path / "seen"), workers=processes).fit(
        IMAGES, LABELS
    )
    assert "ensemble: 100%" in screen.getvalue()


def test_quick_work_shows_nothing_and_an_error_leaves_no_bar_open(capsys):
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError), progress.meter("outer", 2), progress.meter("inner"):
        raise ZeroDivisionError
    assert capsys.readouterr().err == "" and progress._open.get() is None
    assert threading.active_count() <= threads + 1  # tqdm keeps one of its own
