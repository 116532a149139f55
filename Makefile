PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: chat demo test test-all lint cpp-test bench setup

demo: $(READY)
	$(BIN)/python examples/demo.py

chat: $(READY)
	$(BIN)/python examples/llama/generate.py $(or $(ARGS),--prompt "Why is the sky blue?")

test: $(READY)
	$(BIN)/pytest -n 2

test-all: $(READY)
	$(BIN)/pytest -n 2 --all

cpp-test: $(READY)
	tests/cpp/run "$(CURDIR)/$(BIN)/python" "$$SRC" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/workloads/run.py $(ARGS)

setup: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	$(BIN)/python -m compileall -q src
	touch $@
