PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install run test test-fast lint fmt

install: $(INSTALLED)

# The links make api/, service/ and workers/ importable as everstep.api and so on.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	mkdir -p .venv/src/everstep
	for room in api service workers; do ln -sfn ../../../$$room .venv/src/everstep/$$room; done
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python examples/first_run.py

test: lint
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fmt: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
