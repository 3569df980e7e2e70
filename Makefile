PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test cuda cuda-interpreted cuda-compiled wgpu cluster network lint compat

run: .venv/plain
	$(BIN)/wherry run hf.co/HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" </dev/null

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not ray and not cuda and not wgpu" --ignore tests/cuda --ignore tests/portable

# Needs no GPU: the kernels run in Triton's interpreter, and are compiled for three GPUs.
cuda: cuda-interpreted cuda-compiled

cuda-interpreted: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not compiles and not cpu and not wgpu" tests/cuda tests/backends/test_ops.py

cuda-compiled: .venv/dev
	$(BIN)/pytest -q tests/cuda/test_compiling.py

# Needs no GPU, but without one Mesa's lavapipe.
wgpu: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not cpu and not cuda" tests/portable tests/backends/test_ops.py

cluster: .venv/dev
	$(BIN)/pytest -q -m ray tests/cluster

network: .venv/dev
	unshare --map-root-user --net $(BIN)/pytest -q tests/network

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs the shared material and its peers; see docs/development.md.
compat: .venv/compat
	$(BIN)/pytest -q tests/peers

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("wherry needs Python 3.11 or later; name one with PYTHON=" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/plain: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/plain

.venv/compat: .venv/dev
	$(BIN)/pip install --quiet --editable '.[compat]'
	@touch $@
