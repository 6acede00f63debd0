PYTHON ?= python3
# The PyTorch to install, such as TORCH="torch==2.13.0".
TORCH ?= torch
# For the benchmarks: a folder with the train.parquet and test.parquet of Gowalla's check-ins.
GOWALLA ?=
BIN := .venv/bin
# The GPU targets install nothing: they use .venv if it is there, and otherwise $(PYTHON).
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: run test lint test-gpu bench bench-gpu

run: .venv/.installed
	$(BIN)/python -m mf_triton $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-gpu:
	$(GPU_PYTHON) -m pytest --require-gpu -m gpu tests/backends tests/scoring tests/kernels/test_changes.py tests/model/test_ranking.py tests/training/test_streaming.py $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.cpu $(ARGS)
	$(BIN)/python -m benchmarks.waiting $(ARGS)
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.ranking $(if $(GOWALLA),--gowalla $(GOWALLA))
	$(BIN)/python -m benchmarks.document

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(GOWALLA),--gowalla $(GOWALLA)) $(ARGS)

.venv/.installed: pyproject.toml
	@echo "Setting up .venv. PyTorch is large, so this takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.installed
	$(BIN)/pip install --editable ".[$*]"
	touch $@
