PYTHON ?= python3
BIN := .venv/bin
# Environments with a torch of their own take gigabytes, so they live outside the checkout.
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/guard-dev
OLDEST_PYTHON ?= $(PYTHON)
OLDEST := torch==2.11.0 transformers==5.17.0
# Of the constraints, those environments share only this one, without which downloads can fail.
HTTP := $(shell grep ^httpcore2== constraints.txt)
# Two processes of one thread each get more out of two cores than one of two threads.
PARALLEL := OMP_NUM_THREADS=1
WORKERS := --numprocesses 2 --dist loadfile

.PHONY: run test lint test-oldest test-vllm rehearse bench

run: .venv/ready
	$(BIN)/python examples/quickstart.py

test: .venv/ready
	$(PARALLEL) $(BIN)/python -m pytest $(WORKERS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The GPU commands, at toy sizes in Triton's interpreter, with only the base dependencies.
rehearse: .venv/ready
	$(BIN)/uv venv --quiet --allow-existing --python $(OLDEST_PYTHON) $(ENVS)/base
	$(BIN)/uv pip install --quiet --python $(ENVS)/base -r pyproject.toml $(OLDEST)
	$(ENVS)/base/bin/python -m tests.rehearse

test-oldest: .venv/ready
	$(BIN)/uv venv --quiet --allow-existing --python $(OLDEST_PYTHON) $(ENVS)/oldest
	$(BIN)/uv pip install --quiet --python $(ENVS)/oldest -r pyproject.toml --extra bitsandbytes \
		$(OLDEST) $(HTTP) hypothesis peft pytest pytest-asyncio pytest-xdist
	$(PARALLEL) $(ENVS)/oldest/bin/python -m pytest $(WORKERS) tests/kernels tests/text \
		tests/engine tests/streaming tests/test_core.py tests/test_lookup.py \
		tests/integrations/test_hf.py

test-vllm: .venv/ready
	$(BIN)/uv venv --quiet --allow-existing --python $(file <.python-version) $(ENVS)/vllm
	$(BIN)/uv pip install --quiet --python $(ENVS)/vllm -r pyproject.toml --extra vllm \
		$(HTTP) hypothesis pytest pytest-asyncio
	$(ENVS)/vllm/bin/python -m pytest tests/integrations/vllm/test_*.py

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
