PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-arm test-long test-gpu lint bench

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal

test-all: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal --all

test-arm: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal --all tests/emulated tests/embedding/test_arm.py

test-long: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal --all --hypothesis-profile long

test-gpu: .venv/.dev
	$(BIN)/python -c "from opslib import cl; assert cl.Backend()._device.is_gpu, 'no GPU found'"
	$(BIN)/pytest -n auto --dist worksteal --all -k "cl or tensor_cores or tuning"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench .venv/.examples: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
