# Every target sets up what it needs. The machine needs only Python 3.11 and make.

# The first of the given interpreters that runs and has the given version. A pyenv shim can exist and not run.
find_python = $(shell for p in $(2); do \
	"$$p" -c 'import sys; sys.exit(not $(1))' >/dev/null 2>&1 && echo "$$p" && break; done)
PYENV_ROOT ?= $(HOME)/.pyenv

PYTHON ?= $(call find_python,sys.hexversion >= 0x030B0000,python3.11 python3 python)
OLD_PYTHON ?= $(call find_python,sys.hexversion >> 16 == 0x0309,python3.9 $(PYENV_ROOT)/versions/3.9*/bin/python)
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=

BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check

# Stamp files: each stands for a finished installation.
BASE := .venv/.base
DEMO := .venv/.demo
DEV := .venv/.dev
OLD := .venv-py39/.numpy

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.PHONY: help demo test test-old-python old-python lint format docs clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' Makefile

demo: $(DEMO) ## Diagnose a small training that has a planted bug
	$(BIN)/stepscope demo

test: $(DEV) ## Run the tests. Those that lack Python 3.9 or Chromium skip, unless CI is set
	$(if $(OLD_PYTHON),@$(MAKE) --no-print-directory old-python)
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

test-old-python: $(DEV) $(OLD) ## Run the probe on Python 3.9
	$(BIN)/pytest tests/test_packaging.py -k python_3_9 $(PYTEST_ARGS)

old-python: $(OLD) ## Make .venv-py39. OLD_PYTHON names the interpreter, if none is found
	@:

lint: $(DEV) ## Check style, types and the layers of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(DEV) ## Mend what ruff can
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(DEV) ## Write docs/rules.md from the rules' docstrings
	@mkdir -p docs
	$(BIN)/python -m stepscope.views.reference > .venv/rules.md
	mv .venv/rules.md docs/rules.md

clean: ## Delete the environments and caches. Recorded runs stay
	rm -rf .venv .venv-* build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# torch goes in first and pinned. Left to the extras, pip would take the newest release, whatever its size.
$(BASE):
	$(or $(PYTHON),$(error No Python 3.11 or newer was found. Name one: make PYTHON=/path/to/python)) -m venv .venv
	$(BIN)/python $(PIP) '$(TORCH)'
	@touch $@

$(DEMO): pyproject.toml $(BASE)
	$(BIN)/python $(PIP) --editable '.[demo]'
	@touch $@

$(DEV): pyproject.toml $(BASE)
	$(BIN)/python $(PIP) --editable '.[demo,dev]'
	@touch $(DEMO) $@

# The oldest Python and NumPy that the probe supports, and nothing of ours.
$(OLD):
	$(or $(OLD_PYTHON),$(error No Python 3.9 was found. Name one: make OLD_PYTHON=/path/to/python)) -m venv .venv-py39
	.venv-py39/bin/python $(PIP) 'numpy==1.23.*'
	@touch $@
