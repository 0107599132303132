# Every target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# More than a small machine's cores, since many tests mostly wait.
JOBS ?= 3
PYTEST = $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder \
	--durations 20
DEV := train,postgres,dev
EXTRA := browser or download or kubernetes or postgres or slow or slurm

# Pip compiles on one core, and the packages' own tests too. A few of torch's files are for a
# newer Python, so compiling may fail.
define install
$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(1)]'
@$(BIN)/python -m compileall -qq -j0 -x '/tests/|/transformers/models/' .venv/lib || true
endef

.PHONY: demo test test-all test-gpu lint format

demo: .venv/.train
	$(BIN)/stagewatch demo

# Needs only Python.
test: .venv/.dev
	$(PYTEST) -m "not ($(EXTRA))"

# Also needs the network and the programs that .ci/run installs.
test-all: private JOBS = 4
test-all: test
	PATH="$(CURDIR)/.tools/kubernetes/bin:$$PATH" $(PYTEST) -m "$(EXTRA)"

# Needs one GPU, and uses up to four. It saves evidence in tests/gpu/recorded, which is to be committed.
test-gpu: .venv/.dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU here")'
	$(BIN)/python -m pytest -ra tests/gpu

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
	$(call install,train)
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Stagewatch and its test tools into .venv; this takes a few minutes."
	$(call install,$(DEV))
	@touch .venv/.train $@
