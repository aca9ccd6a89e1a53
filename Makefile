PYTHON ?= python3
BIN := .venv/bin
# Environments with a torch of their own take gigabytes, so they live outside the checkout.
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/guard-dev
OLDEST_PYTHON ?= $(PYTHON)

.PHONY: run test lint test-oldest test-vllm bench

run: .venv/ready
	$(BIN)/python examples/quickstart.py

test: .venv/ready
	$(BIN)/python -m pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest: .venv/ready
	$(BIN)/uv venv --quiet --allow-existing --python $(OLDEST_PYTHON) $(ENVS)/oldest
	$(BIN)/uv pip install --quiet --python $(ENVS)/oldest -r pyproject.toml --extra bitsandbytes \
		torch==2.11.0 transformers==5.17.0 hypothesis peft pytest pytest-asyncio
	$(ENVS)/oldest/bin/python -m pytest tests/kernels tests/text tests/engine tests/scoring tests/decision tests/test_core.py \
		tests/test_lookup.py tests/integrations/test_hf.py

test-vllm: .venv/ready
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(ENVS)/vllm
	$(BIN)/uv pip install --quiet --python $(ENVS)/vllm -r pyproject.toml --extra vllm \
		hypothesis pytest pytest-asyncio
	$(ENVS)/vllm/bin/python -m pytest tests/integrations/vllm/test_plugin.py

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
