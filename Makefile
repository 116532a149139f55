PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
GPU_TESTS := tests/gpu tests/ops tests/frontend tests/cpu/test_faults.py

.PHONY: chat demo test test-all test-toolchain lint generate cpp-test gpu-check bench setup

demo: $(READY)
	$(BIN)/openpto demo

chat: $(READY)
	$(BIN)/python examples/llama/generate.py $(or $(ARGS),--prompt "Why is the sky blue?")

test: $(READY)
	$(BIN)/pytest -n 2

test-all: $(READY)
	$(BIN)/pytest -n 2 --all

cpp-test: $(READY)
	tests/cpp/run "$(CURDIR)/$(BIN)/python" "$$SRC" $(ARGS)

# Uses the Python at hand, not .venv: it needs torch with CUDA, and must not need a network.
gpu-check: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	OMP_NUM_THREADS=1 PYPTO_BACKEND=gpu \
	$(PYTHON) -m pytest -n auto --maxprocesses 16 --gpu --tb=short $(GPU_TESTS); \
	status=$$?; $(PYTHON) -m benchmarks.on_gpu $(ARGS) && exit $$status

test-toolchain: $(READY)
	$(BIN)/pytest -n 2 tests/cpp

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(READY)
	$(BIN)/python docs/generate.py
	$(BIN)/python tests/surface.py

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

setup: $(READY)

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement requirements.txt --editable .
	$(BIN)/python -m compileall -q src
	touch $@
