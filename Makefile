PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test slow cuda cuda-interpreted cuda-compiled wgpu cluster network lint compat

run test:
	$(PYTHON) tasks.py $@

slow: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow tests/api tests/models/test_towers.py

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
	$(BIN)/pytest -q tests/peers tests/release

.venv/plain .venv/dev .venv/compat: pyproject.toml
	$(PYTHON) tasks.py $(@F)
