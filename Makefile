PYTHON ?= python3
# More for pip when it installs PyTorch, such as the index of a build for an older driver.
TORCH_OPTIONS ?=
# Those that are supported beside the one in constraints.txt.
OTHER_TRITONS := 3.6.0 3.7.1 3.9.0
# For the benchmarks: a folder with the train.parquet and test.parquet of Gowalla's check-ins.
GOWALLA ?=
# And a folder with the public sets that docs/architecture.md lists under Tests.
DATA ?=
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
# The GPU targets install nothing: they use .venv if it is there, and otherwise $(PYTHON).
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: run test test-tritons lint test-gpu bench bench-gpu

run: .venv/.installed
	$(BIN)/python -m mf_triton $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-tritons: $(OTHER_TRITONS:%=test-triton-%)

test-triton-%: .venv/.dev .venv/tritons/%/.installed
	PYTHONPATH=$(CURDIR)/.venv/tritons/$* MF_TRITON_EXPECTED_TRITON=$* \
		$(BIN)/python -m pytest -n 2 tests/kernels/test_families.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test-gpu:
	$(GPU_PYTHON) -m pytest --require-gpu -m gpu tests/backends tests/scoring tests/tensors tests/kernels/test_changes.py tests/model/test_ranking.py tests/training/test_streaming.py $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks.cpu $(ARGS)
	$(BIN)/python -m benchmarks.waiting $(ARGS)
	$(BIN)/python -m benchmarks.overheads
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.embedding $(if $(DATA),--data $(DATA))
	$(BIN)/python -m benchmarks.ranking $(if $(GOWALLA),--gowalla $(GOWALLA))
	$(BIN)/python -m benchmarks.serving $(if $(GOWALLA),--gowalla $(GOWALLA))
	$(if $(DATA),$(BIN)/python -m benchmarks.next $(DATA))
	$(if $(DATA),$(BIN)/python -m benchmarks.rules $(DATA))
	$(if $(DATA),$(BIN)/python -m benchmarks.nightly $(DATA))
	$(BIN)/python -m benchmarks.document

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(GOWALLA),--gowalla $(GOWALLA)) $(ARGS)
	$(GPU_PYTHON) -m benchmarks.embedding $(ARGS)
	$(GPU_PYTHON) -m benchmarks.overheads $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	@echo "Setting up .venv. PyTorch is large, so this takes a few minutes, once."
	$(PYTHON) -m venv .venv
	$(INSTALL) torch $(TORCH_OPTIONS)
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.installed
	$(INSTALL) --editable ".[$*]"
	touch $@

.PRECIOUS: .venv/tritons/%/.installed
.venv/tritons/%/.installed: | .venv/.installed
	$(BIN)/pip install --no-deps --upgrade --target $(@D) triton==$*
	touch $@
