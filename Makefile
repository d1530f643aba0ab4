PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install run test test-fast lint fmt bench strace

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

# One test follows every connection that a run makes.
strace:
	command -v strace >/dev/null || { apt-get update -qq && apt-get install -y -qq strace; }

test: lint strace
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -u -m benchmarks.recovery
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --nproc-per-node=2 --master-addr=127.0.0.1 -m benchmarks.tensor_parallel

fmt: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
