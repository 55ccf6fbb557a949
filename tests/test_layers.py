"""Each room imports only from the rooms before it, no import goes in a circle, and notebooks lie with their modules."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import numpy as np

import paper_repro

PACKAGE = Path(paper_repro.__file__).parent
ROOMS = "common theory data training defences votes ensemble classifier experiments figures audits commands cli".split()
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file.parent != PACKAGE or file.stem == "cli"
}


def imports(module):
    """The modules of ours that `module` imports, even inside a function."""
    package, found = ".".join(FILES[module].relative_to(PACKAGE.parent).parts[:-1]), set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            found |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
            found |= {
                f"{source}.{paper_repro._HOME.get(alias.name)}" for alias in node.names if source == "paper_repro"
            }
    return {name.removeprefix("paper_repro.") for name in found if name.startswith("paper_repro.")} & FILES.keys() - {
        module
    }


def test_each_room_imports_only_from_those_before_it():
    def level(module):
        return ROOMS.index(module.partition(".")[0])

    assert "training.learners" in imports("defences.base") and "training.heads" in imports("defences.smoothed")
    assert [(module, other) for module in FILES for other in imports(module) if level(other) > level(module)] == []
    assert [
        module for module in FILES if level(module) == 2 and any(level(other) == 1 for other in imports(module))
    ] == []


def test_there_is_no_import_cycle():
    assert len(list(TopologicalSorter({module: imports(module) for module in FILES}).static_order())) == len(FILES)


def test_each_exporting_notebook_lies_in_its_modules_folder():
    for file in FILES.values():
        for notebook in re.findall(r"^# %% .*nbs/(\S+\.ipynb)", file.read_text("utf-8"), re.MULTILINE):
            assert Path(notebook).parent == file.parent.relative_to(PACKAGE), notebook


def test_the_ensemble_and_the_classifier_know_no_defence_by_name():
    kinds = {"DPA", "DPSGD", "Bagging", "Neighbours", "Nested", "Smoothed", "PatchMasking", "Mechanism", "census"}
    for module in (module for module in FILES if module.startswith(("votes", "ensemble", "classifier.estimator"))):
        nodes = ast.walk(ast.parse(FILES[module].read_text("utf-8")))
        assert not kinds & {getattr(node, "id", getattr(node, "attr", None)) for node in nodes}, module


def test_a_plain_fit_and_certify_runs_through_few_modules():
    x, y, files = np.eye(40), np.arange(40) % 2, set()

    def call():
        paper_repro.CertifiedClassifier(paper_repro.DPA(partitions=2), 2).fit(x, y).certify(x)

    call()
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.setprofile(None)
    used = sorted(module for module, file in FILES.items() if file in files and not module.startswith("common"))
    assert 10 < len(used) <= 18, used
