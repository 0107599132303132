# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
JOBS ?= 2
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --durations 10
EXTRA := browser or download or kubernetes or postgres or slow or slurm

.PHONY: demo test test-all lint format

demo: .venv/.train
	$(BIN)/stagewatch demo

# Needs only Python.
test: .venv/.dev
	$(PYTEST) -m "not ($(EXTRA))"

# Also needs the network and the programs that .ci/run installs.
test-all: test
	PATH="$(CURDIR)/.tools/kubernetes/bin:$$PATH" $(PYTEST) -m "$(EXTRA)"

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m pytest --quiet tests/test_import_rules.py

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Stagewatch needs Python 3.11 or newer: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Stagewatch, torch and DeepSpeed into .venv; this takes a few minutes."
	$(INSTALL) --editable '.[train]'
	@touch $@

.venv/.dev: .venv/.train
	$(INSTALL) --editable '.[train,postgres,dev]'
	@touch $@
