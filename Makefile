PYTHON ?= python3
BIN := .venv/bin
SEED ?= $(shell date +%s)
COUNT ?= 1000
PLUGINS := $(wildcard plugins/*)

.PHONY: demo test test-cuda lint bench race loops gradients functions jobs ops costs decisions products gpu fuzz

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/pytest -n auto --dist worksteal

test-cuda: .venv/.installed
	EVERY_ARCHITECTURE=1 $(BIN)/pytest -n auto --dist worksteal --timeout 3000 tests/compiler/test_cuda_coverage.py $(ARGS)

# These are test-3.14, test-3.14t, test-aarch64 and test-windows. Emulated code can be twenty times slower.
test-%: .venv-%/run
	$< -m pytest -n auto --dist worksteal --timeout 3000 $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.installed
	for fuzzer in tests/fuzz*.py; do $(BIN)/python $$fuzzer $(SEED) $(COUNT) || exit 1; done

bench: .venv/.installed
	$(BIN)/asv machine --yes
	$(BIN)/asv run --python=same $(ARGS)

race: .venv-race/.installed
	.venv-race/bin/python -m asv_benchmarks.race $(ARGS)

loops: .venv/.installed
	$(BIN)/python -m asv_benchmarks.loop_race $(ARGS)

gradients: .venv-race/.installed
	.venv-race/bin/python -m asv_benchmarks.gradient_race $(ARGS)

functions: .venv/.installed
	$(BIN)/python -m asv_benchmarks.function_race $(ARGS)

jobs: .venv-race/.installed
	.venv-race/bin/python -m asv_benchmarks.job_race

ops: .venv/.installed
	$(BIN)/python -m asv_benchmarks.op_race

costs: .venv-race/.installed
	.venv-race/bin/python -m asv_benchmarks.costs

decisions: .venv/.installed
	$(BIN)/python -m asv_benchmarks.decisions $(ARGS)

products: .venv/.installed
	$(BIN)/python -m asv_benchmarks.products $(ARGS)

gpu: .venv-gpu/.installed
	.venv-gpu/bin/pytest tests/on_gpu*.py
	.venv-gpu/bin/python -m asv_benchmarks.gpu_race

.venv/.installed: pyproject.toml $(PLUGINS:=/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]" $(PLUGINS:%=--editable %)
	touch $@

# The peers are large, so they get an environment of their own.
.venv-race/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-race
	.venv-race/bin/pip install --quiet --editable . jax pytensor torch==2.13.0
	touch $@

.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[cuda]" pytest pytest-timeout "jax[cuda13]" torch
	touch $@

.PRECIOUS: .venv-%/run
.venv-%/run: .venv/.installed tools/set_up_platform.sh
	tools/set_up_platform.sh $*
