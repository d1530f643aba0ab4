PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TRAINING := tests/system tests/service/controller tests/workers/test_techniques.py tests/workers/test_families.py

# Modules are compiled at their first import, which is minutes quicker than compiling all that is installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test test-training test-rest test-fast test-sim test-long test-oldest lint fmt docs families bench bench-gpu gpu-check tools

install: $(INSTALLED)


$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/python examples/first_run.py

# What the tests start or drive. One follows every connection of a run, and others cut links between network namespaces.
tools: .tools/bin/weed
	for name in strace ip curl jq chromium prometheus promtool /usr/sbin/pgbouncer /usr/lib/postgresql/*/bin/postgres; do command -v $$name >/dev/null || { \
	  apt-get update -qq && apt-get install -y -qq --no-install-recommends strace iproute2 curl jq chromium prometheus postgresql pgbouncer; exit; }; done

.tools/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge \
	  seaweedfs kubernetes-server kubernetes-helm etcd docker-compose

# What needs no cluster runs beside the tests that train, which spend much of their time waiting.
test:
	$(MAKE) --jobs=2 install tools
	$(MAKE) --jobs=2 --keep-going --output-sync=target test-training test-rest

test-training: install
	$(BIN)/pytest $(TRAINING)

test-rest: lint
	$(BIN)/pytest $(addprefix --ignore=,$(TRAINING))

test-fast: install
	$(BIN)/pytest -m 'not slow'

# Seeded schedules of faults through the real controller. SEED=N replays one, and prints what happened.
test-sim: install
	$(BIN)/python -u -m tests.simulation $(if $(SEED),--seed $(SEED),--seeds $(or $(SEEDS),2000) --first $(or $(FIRST),0))

# The faults and layouts that `make test` leaves out, the soaks, and half an hour with no alarm.
test-long: install tools
	$(BIN)/pytest -m long

# The engine on the oldest versions that pyproject.toml allows. constraints.txt has the newest.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile 'torch==2.11.*' 'transformers==5.17.*'
	$(MAKE) gpu-check PYTHON=.venv-oldest/bin/python OPTIONS="--rehearse $(OPTIONS)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install tools
	$(BIN)/pip install --quiet --no-deps torchft==0.2.0 || echo "torchft is left out"
	$(BIN)/pip install --quiet --constraint constraints.txt deepspeed==0.20.3 || echo "DeepSpeed is left out"
	$(BIN)/python -u -m benchmarks.recovery
	$(BIN)/python -u -m benchmarks.overhead
	$(BIN)/python -u -m benchmarks.protection
	$(BIN)/python -u -m benchmarks.figures
	$(BIN)/python -u -m benchmarks.steering
	$(BIN)/python -u -m benchmarks.service
	$(BIN)/python -u -m benchmarks.scheduling
	$(BIN)/python -u -m benchmarks.data
	$(BIN)/python -u -m benchmarks.techniques
	$(BIN)/python -u -m benchmarks.throughput
	$(BIN)/python -u -m benchmarks.fine_tuning
	$(BIN)/python -u -m benchmarks.dpo
	$(BIN)/python -u -m benchmarks.long_rows
	$(BIN)/python -u -m benchmarks.release
	$(BIN)/python -u -m benchmarks.dry_run
	$(BIN)/python -u -m benchmarks.planner
	$(BIN)/python -u -m benchmarks.planner_published
	$(BIN)/python -u -m benchmarks.simulation
	$(BIN)/python -u -m benchmarks.controller
	$(BIN)/python -u -m benchmarks.scale

# These two run with any Python that has torch and transformers. Nothing is installed.
bench-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -u -m benchmarks.gpu_check --speed $(OPTIONS)

gpu-check:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -u -m benchmarks.gpu_check $(OPTIONS)

docs: install
	$(BIN)/python -m docs.spec_tables

# Trains a small job on a local Ray cluster, kills a trainer, and rewrites docs/dashboard.png.
.PHONY: screenshot
screenshot: install tools
	$(BIN)/python -m docs.screenshot

# Probes every causal family of transformers, and rewrites the table in docs/families.md.
families: install
	$(BIN)/python -u -m benchmarks.families --write

fmt: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
