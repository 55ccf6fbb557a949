PYTHON ?= python$(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: figures test lint export docs gpu-check

figures: .venv/.core
	$(BIN)/paper-repro figures --out figures

test: .venv/.dev
	HF_HUB_OFFLINE=1 MPLBACKEND=Agg $(BIN)/nbdev-test --n-workers 2
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q -n 2

gpu-check: .venv/.dev
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/mypy

export: .venv/.dev
	$(BIN)/nbdev-export

docs: .venv/.dev
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on PATH: https://quarto.org"; exit 1; }
	rm -rf _proc && $(BIN)/nbdev-proc-nbs
	find _proc -name '*.ipynb' -exec perl -pi -e 's#\]\(\.\./((\.\./)*docs/)#]($$1#g' {} +
	mkdir -p _proc/docs
	for page in docs/*.md; do sed 's#](\.\./nbs/#](../#g; s/\\|/|/g' $$page > _proc/$$page; done
	quarto render _proc --output-dir _docs
	rm -rf _docs && mv _proc/_docs _docs

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | .venv/bin/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | .venv/bin/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.core
