# FlashAttention-4 and vLLM have no builds for Python 3.15.
PYTHON ?= $(or $(shell command -v python3.14),python3)
BIN = .venv/bin

.PHONY: demo gpu test test-hub test-vllm

demo: .venv/.base
	$(BIN)/python prepare.py
	$(BIN)/python train.py config/demo.py
	$(BIN)/python sample.py out/demo --prompt "def " --temperature 0.7 --top_p 0.95 --max_new_tokens 400

gpu: .venv/.gpu
	$(BIN)/python bench.py accept

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -n 2
	$(BIN)/pytest -q -n 2

test-hub: .venv/.dev
	$(BIN)/pytest -q -m hub

# Run this one in an environment that has vLLM.
test-vllm:
	$(PYTHON) -m pip install -q pytest .
	$(PYTHON) -m pytest -q -m vllm tests/test_vllm.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

.venv/.gpu: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e ".[flash,fp8,bench]"
	touch $@
