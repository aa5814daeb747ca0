# `make demo` and `make test` set up .venv first. PYTHON is the interpreter that it is made from.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo check test test-lowest rehearse lint gpu-check docs site

demo: .venv/.ready
	$(BIN)/ucl-dist train -c quickstart

# Lint, and the tests that cover most for their time.
QUICK_TESTS := tests/config tests/data/views tests/data/test_streams.py tests/policies tests/objectives/test_losses.py \
  tests/strategies tests/engine/test_optimiser.py tests/engine/test_trainer.py tests/evaluation/test_knn.py \
  tests/experiments tests/reporting/test_papers.py tests/workflows/test_one_encoder.py tests/stored
check: lint
	$(BIN)/python -m pytest -q -n 2 -m 'not gpu and not xdist_group' $(QUICK_TESTS)

test: .venv/.ready-dev
	$(BIN)/python -m pytest -n 2 -m 'not gpu and not null'
	$(MAKE) rehearse

# The tests that need a GPU, on a simulated one, and those at full size on the null device.
rehearse: .venv/.ready-dev
	$(BIN)/python tools/rehearse.py run pytest -n 2 -m gpu
	$(BIN)/python tools/rehearse.py null pytest -n 2 -m null tests/tools

# On the oldest releases that pyproject.toml allows. PyTorch and FFCV stay those of .venv, unless LOWEST names others.
LOWEST_PYTHON ?= $(BIN)/python
LOWEST_TESTS ?= tests/data/sources tests/workflows/test_shipping.py tests/reporting -k 'not wandb and not tensorboard and not onnx and not ranks'
test-lowest: .venv/lowest
	PYTHONPATH=.venv/lowest/site-packages:$(wildcard .venv/lib/*/site-packages) $(LOWEST_PYTHON) -m pytest -n 2 -W ignore $(LOWEST_TESTS)

# dill, with which the tests' Parquet files are written, tells a library by the `site-packages` in its path.
.venv/lowest: .venv/.ready-dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --target $@/site-packages --no-deps $$($(BIN)/python tools/lowest.py) $(LOWEST)

lint: .venv/.ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.ready-dev
	$(BIN)/python tools/config_reference.py > docs/config.md
	$(MAKE) site

# The manual, at site/docs/index.html. A link or an anchor that leads nowhere fails the build.
site: .venv/.ready-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . site

# The most important parts come first, and none that fails stops the others. All that they show is in gpu-check.json.
# For an environment that is already there: make gpu-check GPU_PYTHON=python
GPU_PYTHON ?= $(BIN)/python
GPU_PARTS ?= steps.mcc_224 steps.simsiam_32 scoring cifar10 tests steps waits.first_step.small waits.embed.large
gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/.ready-dev)
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(GPU_PYTHON) tools/bench.py --gpu --json gpu-check.json --only $(GPU_PARTS) $(BENCH)

.venv/.ready: pyproject.toml tools/setup.sh
	bash tools/setup.sh "$(PYTHON)"
	touch $@

.venv/.ready-dev: .venv/.ready
	$(BIN)/python -m pip install --quiet -e '.[dev]'
	touch $@
