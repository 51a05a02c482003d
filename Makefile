# Needs Python 3.11 or later: make test PYTHON=python3.12
PYTHON ?= python3
VENV ?= .venv
# Most tests wait on servers and processes, so more of them than there are cores can run at once.
JOBS ?= 3
BIN := $(VENV)/bin
# Short chaos runs alone. Its canaries have only 30 s, and its four stacks fill two cores.
SHORT_CHAOS := tests/chaos/test_short_run.py
PYTEST = $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder --ignore $(SHORT_CHAOS)

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-chaos test-all lint simulate chaos bench

demo: $(VENV)/.installed
	@$(BIN)/servicebus demo $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow $(ARGS)

test-chaos: $(VENV)/.installed-dev
	$(BIN)/pytest $(SHORT_CHAOS) $(ARGS)

test-all: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-chaos)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

simulate: $(VENV)/.installed-dev
	$(BIN)/python -m tests.simulation $(ARGS)

chaos: $(VENV)/.installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# pip comes last in a new environment, so a half-made one is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("servicebus needs Python 3.11 or later. Name one with PYTHON=python3.12.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dashboard]'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[bench]'
	@touch $@
