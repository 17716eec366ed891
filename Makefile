# Each target installs what it needs into $(VENV), and again when pyproject.toml changes.
PYTHON ?= python3
VENV ?= .venv
OUT ?= out/demo
BIN := $(VENV)/bin
# Python compiles only what is imported, a small part of what is installed, and must be let to keep the result.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# A peer in the tests. It comes without its dependencies, which the test extra already has.
TRL := trl==1.20.*
# The version that the tests are run with.
TORCH ?= torch==2.13.0

.PHONY: demo test test-slow lint docs

demo: $(VENV)/.train
	$(BIN)/curate demo --out $(OUT)
	$(BIN)/curate-train demo --data $(OUT) --out $(OUT:/=)-trained
	@echo 'To have curate and curate-train in this shell: . $(BIN)/activate'

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

test-slow: $(VENV)/.test
	$(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/python tools/api_reference.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.train: pyproject.toml | $(BIN)/pip
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable '.[train]'
	@touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable '.[test]'
	$(INSTALL) --no-deps '$(TRL)'
	@touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[lint]'
	@touch $@

# The targets share one environment, which two pips must not write at once.
.NOTPARALLEL:
