"""Runs that are split, killed or starved of disk must end in the same votes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from paper_repro import CertifiedClassifier, load_votes
from paper_repro.cli import main
from paper_repro.experiments.datasets import load_source

COMMAND = [sys.executable, "-c", "import sys; from paper_repro.cli import main; sys.exit(main())"]
SETTINGS = """
[smoke.heads]
extends = smoke.mnist-joint-dpsgd
models = 80
seed = 3
[smoke.private]
extends = digits, dpsgd-network
model = tiny_model:build
models = 8
seed = 3
epochs = 1, 2
views = 2
shift = 1
[smoke.partitioned]
extends = digits, dpa-network
model = tiny_model:build
partitions = 6
max_epochs = 3
"""
MODEL = """
import os
from pathlib import Path
from torch import nn

def build(classes):
    order = Path(__file__).with_name("die")
    halfway = list(order.parent.glob("ray/smoke/parts/private*/*.npz"))
    if halfway and order.exists() and str(os.getpid()) != order.read_text():
        order.unlink()
        os.kill(os.getpid(), 9)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, classes))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with settings, a user's model, and the votes of a serial run."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "settings.ini").write_text(SETTINGS)
    (folder / "tiny_model.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder))
        assert main(arguments(folder, "serial", "--workers", "1")) == 0
        yield folder


def arguments(project, out, *more, names=("heads", "private", "partitioned")):
    return [
        "run",
        *names,
        "--scale",
        "smoke",
        "--settings",
        str(project / "settings.ini"),
        "--out",
        str(project / out),
        *more,
    ]


def assert_same_votes(project, out, pattern="*.npz"):
    expected = sorted((project / "serial" / "smoke").glob(pattern))
    assert expected
    for path in expected:
        theirs, ours = load_votes(path), load_votes(project / out / "smoke" / path.name)
        assert np.array_equal(theirs.counts, ours.counts) and theirs.identity() == ours.identity()


def parts(project, out):
    return {path: path.stat().st_mtime_ns for path in sorted((project / out).glob("smoke/parts/*/*.npz"))}


def test_shards_and_worker_processes(project):
    for shard, workers in [("2/3", "1"), ("0/3", "2"), ("1/3", "1")]:
        assert not list((project / "shards").glob("smoke/*.npz"))
        assert main(arguments(project, "shards", "--shard", shard, "--workers", workers)) == 0
    assert_same_votes(project, "shards")


def test_merging_by_hand(project, cli, refused):
    files = sorted((project / "serial").glob("smoke/parts/heads*/*.npz"))
    other = next((project / "serial").glob("smoke/parts/private*/*.npz"))
    refused("more than once", "merge", *files, files[0], "--out", "all.npz")
    refused("different runs", "merge", files[0], other, "--out", "all.npz")
    assert not Path("all.npz").exists() and cli("merge", *files, "--out", "all.npz")[0] == 0
    assert np.array_equal(load_votes("all.npz").counts, load_votes(project / "serial/smoke/heads.npz").counts)


def test_a_killed_driver_resumes(project):
    driver = subprocess.Popen(COMMAND + arguments(project, "killed", "--workers", "1"), stderr=subprocess.DEVNULL)
    while len(parts(project, "killed")) < 4 and driver.poll() is None:
        time.sleep(0.005)
    driver.send_signal(signal.SIGKILL)
    driver.wait()
    saved = parts(project, "killed")
    assert 4 <= len(saved) < len(parts(project, "serial"))
    assert main(arguments(project, "killed", "--workers", "1")) == 0
    assert_same_votes(project, "killed")
    assert saved.items() <= parts(project, "killed").items()


def test_a_full_disk_and_a_truncated_file_lose_nothing(project, cli, refused, monkeypatch):
    command, real = arguments(project, "full", names=["heads"]), os.fsync

    def fills_up(descriptor):
        if len(parts(project, "full")) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        status, _, err = cli(*command)
    assert status == 1 and "No space left on device" in err.splitlines()[-1]
    damaged, *intact = saved = parts(project, "full")
    assert len(intact) == 2 and not list((project / "full").rglob("*.partial"))

    damaged.write_bytes(damaged.read_bytes()[:300])
    refused(damaged.name, *command)
    damaged.unlink()
    assert cli(*command)[0] == 0
    assert_same_votes(project, "full", "heads.npz")
    assert all(parts(project, "full")[path] == saved[path] for path in intact)


def test_changed_settings_neither_reuse_nor_destroy_old_work(project, cli):
    for seed in (0, 1):
        command = arguments(project, "changed", "--set", f"seed={seed}", "--set", "models=8", names=["heads"])
        assert cli(*command)[0] == 0
    first, second = map(load_votes, [*project.glob("changed/smoke/replaced/*/*"), project / "changed/smoke/heads.npz"])
    assert (first.settings["seed"], second.settings["seed"]) == (0, 1)
    assert not np.array_equal(first.counts, second.counts)


def test_only_the_papers_experiments_on_the_papers_data_have_a_known_seed(cli, digits):
    Path("settings.ini").write_text("[smoke.mine]\nextends = smoke.mnist-dpsgd")
    x, y = digits
    np.savez("other.npz", x_train=x[1:1500], y_train=y[1:1500], x_test=x[1500:], y_test=y[1500:])

    def seed(name, out, *more):
        quick = "--scale smoke --set models=16 --set epochs=1".split()
        assert cli("run", name, *quick, "--out", out, *more)[0] == 0
        return [load_votes(path).settings["seed"] for path in Path(out).glob("smoke/*.npz")]

    assert seed("mnist-dpsgd", "a") == [0] != seed("mnist-dpsgd", "b", "--data", "digits=other.npz")
    assert seed("mine", "c", "--shard", "0/2") == []
    (mine,) = seed("mine", "c", "--shard", "1/2")
    assert mine > 2**64 and seed("mine", "c") == [mine] != seed("mine", "d")

    seed("mine", "e", "--shard", "0/2"), seed("mine", "f", "--shard", "1/2")  # shards that share no disk
    shutil.copytree("f", "e", dirs_exist_ok=True)
    assert len(seed("mine", "e")[0]) == 2


def test_validation_votes_are_kept_apart(cli):
    for more in ([], ["--set", "validation=300"]):
        assert cli("run", "mnist-dpa-10", "--scale", "smoke", *more)[0] == 0
    sizes = [len(load_votes(f"runs/smoke/{name}mnist-dpa-10.npz").counts) for name in ("", "validation-300/")]
    assert sizes == [297, 300] and load_votes("runs/smoke/validation-300/mnist-dpa-10.npz").data["train_size"] == 1200


def test_one_size_of_a_sweep_leaves_the_others_and_can_keep_its_weights(cli):
    for name in ("mnist-dpa-10", "mnist-dpa-20"):
        assert cli("run", name, "--scale", "smoke", "--keep-weights")[0] == 0
    votes, model = load_votes("runs/smoke/mnist-dpa-10.npz"), CertifiedClassifier.load("runs/smoke/mnist-dpa-10.model")
    assert np.array_equal(model.vote(load_source("digits")[1]).counts, votes.counts)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--set noise_multiplier=3", "has no effect"),
        ("--set models=3", "has no effect"),
        ("--set extends=dpsgd", "cannot change extends"),
        ("--data mnist=mnist.npz", "experiments use digits"),
        ("--set features=cosines --set grid=0", "grid must be"),
        ("--out file/below", "cannot write"),
        ("--settings idle.ini", "noise_multiplier has no effect"),
    ],
)
def test_options_that_cannot_work_are_refused_before_training(refused, flags, cause):
    Path("file").touch()
    Path("idle.ini").write_text("[smoke.mnist-dpa]\nnoise_multiplier = 3")
    refused(cause, "run", "mnist-dpa", "--scale", "smoke", *flags.split())
    assert not Path("runs").exists()


def test_votes_record_only_the_settings_that_were_used(cli):
    assert cli(*"run mnist-dpa-10 mnist-dpsgd --scale smoke --set noise_multiplier=2 --set epochs=1".split())[0] == 0
    assert "noise_multiplier" not in load_votes("runs/smoke/mnist-dpa-10.npz").settings
    assert load_votes("runs/smoke/mnist-dpsgd.npz").mechanism.noise_multiplier == 2


def test_a_name_that_the_locale_cannot_spell(tmp_path):
    (tmp_path / "settings.ini").write_text("[smoke.größe]\nextends = smoke.mnist-dpa", "utf-8")
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(
        [*COMMAND, "run", "größe", "--scale", "smoke"], cwd=tmp_path, env=plain, capture_output=True
    )
    assert result.returncode == 1 and b"PYTHONUTF8" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_workers_do_not_outlive_their_driver(project, how):
    command = arguments(project, how.name, "--workers", "2", "--set", "models=5000", names=["private"])
    driver = subprocess.Popen(COMMAND + command, stderr=subprocess.DEVNULL)
    while not parts(project, how.name) and driver.poll() is None:
        time.sleep(0.05)
    workers = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(how)
    driver.wait()

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while (left := list(filter(alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert len(workers) >= 2 and not left


@pytest.mark.parametrize(("address", "variable"), [("local", None), ("auto", "local"), (" local", None), ("", None)])
def test_ray_is_never_asked_to_start_a_cluster(refused, monkeypatch, address, variable):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that nothing can start, whatever happens
    monkeypatch.setenv("RAY_ADDRESS", variable or "")
    refused("not a running Ray cluster", "run", "mnist-dpa", "--scale", "smoke", "--ray", address)


def test_two_ray_nodes_on_loopback_with_a_worker_killed(project, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for binding to loopback alone
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    # The dashboard process asks cloud metadata services where it runs, even with usage reporting off.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *args, **options: None)
    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        cluster.add_node(**node)
        (project / "die").write_text(str(os.getpid()))
        assert main(arguments(project, "ray", "--ray", cluster.address)) == 0
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
        assert not (project / "die").exists()
    finally:
        (project / "die").unlink(missing_ok=True)
        ray.shutdown()
        cluster.shutdown()
    assert_same_votes(project, "ray")
