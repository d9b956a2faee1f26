PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint benchmark gpu

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py

test: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

test-slow: .venv/installed-test
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 -m slow

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks

# The tests and all benchmarks on an NVIDIA card, written to benchmark-results.md.
gpu: .venv/installed-cuda .venv/installed-test .venv/installed-benchmark
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(BIN)/python -m benchmarks.refresh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
