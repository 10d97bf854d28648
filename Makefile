# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FUZZ_SECONDS ?= 300

# Temporal's command, which has its dev server: yours, or else one that is installed from conda-forge.
TEMPORAL ?= $(or $(shell command -v temporal),$(VENV)/temporal/bin/temporal)
WITH_TEMPORAL = PATH="$(abspath $(dir $(TEMPORAL))):$$PATH"

.PHONY: demo test fleet test-fleet chaos-fleet interop ecosystem chaos chaos-bugs fuzz diagrams lint bench bench-against

demo: $(VENV)/.core
	$(BIN)/genswap demo

test: $(VENV)/.test
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

fleet: $(VENV)/.temporal $(TEMPORAL)
	$(WITH_TEMPORAL) $(BIN)/python examples/fleet.py

test-fleet: $(VENV)/.test $(TEMPORAL)
	$(WITH_TEMPORAL) $(BIN)/pytest -n 3 tests/fleet $(ARGS)

chaos-fleet: $(VENV)/.test $(TEMPORAL)
	$(WITH_TEMPORAL) $(BIN)/python tests/support/fleet_chaos.py $(ARGS)

interop: $(VENV)/.test examples/node/node_modules tests/interop/node_modules
	$(BIN)/pytest -m interop $(ARGS)

ecosystem: $(VENV)/ecosystem/.installed
	$(VENV)/ecosystem/bin/pytest -n 2 -m ecosystem tests/ecosystem $(ARGS)

chaos: $(VENV)/.test
	$(BIN)/python tests/support/chaos.py $(ARGS)

chaos-bugs: $(VENV)/.test
	$(BIN)/pytest -n 2 -m chaos_bugs tests/e2e/test_chaos_bugs.py $(ARGS)

fuzz: $(VENV)/.test
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/support/fuzz.py wire -max_total_time=$(FUZZ_SECONDS)
	$(BIN)/python tests/support/fuzz.py bundle -max_total_time=$(FUZZ_SECONDS)
	$(BIN)/python tests/support/fuzz.py worker -max_total_time=$(FUZZ_SECONDS)

diagrams: $(VENV)/.test
	$(BIN)/python tests/support/diagrams.py

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases examples
	$(BIN)/lint-imports

bench: $(VENV)/.bench $(if $(shell command -v micromamba),$(TEMPORAL))
	$(WITH_TEMPORAL) $(BIN)/python -m bench $(ARGS)

bench-against: $(VENV)/.bench
	$(BIN)/python -m bench.against $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "genswap needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.temporal: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(VENV)/.bench: bench/requirements.txt $(VENV)/.test
	$(BIN)/pip install --quiet --requirement $<
	touch $@

# These libraries have an environment of their own, since some change whatever is beside them.
$(VENV)/ecosystem/.installed: tests/ecosystem/requirements.txt pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[test]' --requirement $<
	touch $@

$(VENV)/temporal/bin/temporal: | $(BIN)/python
	@command -v micromamba > /dev/null || { echo "This needs Temporal's command, temporal, on the PATH: brew install temporal, or conda-forge's temporalio-cli. With micromamba there, make installs it."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/temporal --override-channels --channel conda-forge temporalio-cli

%/node_modules: %/package.json
	cd $* && npm install --silent --no-package-lock --no-audit --no-fund
	touch $@
