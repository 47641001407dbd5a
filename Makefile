PYTHON ?= python3
# Set this to --system-site-packages to use a torch that PYTHON already has, such as a CPU build from conda-forge.
VENV_OPTIONS ?=
# The device of `make bench`: cpu, cuda or cuda:N.
DEVICE ?= cpu
# The extra processes of `make test-cuda`. With 0, it runs in one.
CUDA_WORKERS ?= 2
BIN := .venv/bin
# The command that installs packages into .venv.
INSTALL ?= $(BIN)/pip install --no-compile
# Packages are compiled when first imported. Without that cache, each process takes many seconds to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-cuda lint docs bench

demo: .venv/installed
	$(BIN)/infometric demo --report infometric-demo.html

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# The tests that pyproject.toml lists under quick_tests.
test-quick: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

# The CUDA tests on simulated devices, which needs a C++ compiler. With a GPU, `make test` runs them on that.
test-cuda: .venv/installed
	$(BIN)/pytest -q -n $(CUDA_WORKERS) --dist worksteal -m cuda --simulate-cuda

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/installed
	$(BIN)/python docs/site/build.py

bench: .venv/installed
	$(BIN)/pip install -q --no-deps -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.race --device $(DEVICE)
	$(BIN)/python -m benchmarks.speed --device $(DEVICE)

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV_OPTIONS) .venv
	$(INSTALL) -q -r requirements-dev.txt -e .
	touch $@
