# The torch that constraints.txt pins has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# MONAI warns that any config can run code. These are our own.
RUN := $(BIN)/python -W "ignore:parsing config_file" -m monai.bundle run

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: setup demo test test-slow lint configs bundles benchmark gpu

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q common bundles
	touch $@

demo: setup
	$(RUN) inference --config_file bundles/cbct_ct_vxmpp/configs/inference.yaml --output_dir output/demo/thorax
	$(RUN) inference --config_file bundles/abdomen_rcn/configs/inference.yaml --output_dir output/demo/abdomen
	$(RUN) course --config_file bundles/cbct_ct_vxmpp/configs/course.yaml --output_dir output/demo/course

test-slow: setup
	$(PYTEST) -m slow

test: setup
	$(PYTEST) -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

configs: setup
	$(BIN)/python -m ctreg.packaging.configs

bundles: setup
	$(BIN)/ctreg pack cbct_ct_vxmpp
	$(BIN)/ctreg pack abdomen_rcn

benchmark: setup
	$(BIN)/python -m benchmarks $(ARGS)

gpu: setup
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks warm commands training --device cuda $(ARGS)
