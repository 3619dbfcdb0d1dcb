PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installs into the environment $(1). With UV=path/to/uv it takes a third of the time.
install = $(if $(UV),$(UV) pip install --python $(1)/bin/python,$(1)/bin/python -m pip install $(2)) --quiet

.PHONY: bench check-accelerator demo lint test test-slow peers

demo: $(VENV)/installed
	$(BIN)/jaxres demo

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2

test-slow: $(VENV)/installed-dev peers
	XLA_FLAGS= $(BIN)/pytest -m slow -s

# Takes one to two hours on 2 cores. For less: make bench ARGS="train --models resnet18"
bench: $(VENV)/installed peers
	$(BIN)/python experiments/bench/run.py $(ARGS)

# Checks a GPU or a TPU in under 9 minutes. It installs nothing, and takes PYTHON if that is given or VENV is missing.
check-accelerator:
	$(or $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) experiments/bench/accelerator.py $(ARGS)

# The frameworks that the tests compare with. Tests that need them are skipped until this has been run.
peers: .peers/installed

$(VENV)/installed: pyproject.toml requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(call install,$(VENV)) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(call install,$(VENV)) --editable '.[dev]'
	touch $@

.peers/installed: tests/oracles/requirements.txt
	test -x .peers/bin/python || $(PYTHON) -m venv .peers
	$(call install,.peers,--no-compile) --requirement $<
	touch $@
