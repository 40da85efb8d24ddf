# Each target installs what it needs into .venv, so all of them work in a fresh clone.
#   make deblur ARGS=photo.jpg    make test ARGS="-k pool"    make bench ARGS=--help

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= auto
BIN := $(VENV)/bin

.PHONY: demo transformer deblur test test-slow test-windows soak release bench gpu-report api lint

demo: $(VENV)/has-demo
	$(BIN)/python examples/train.py $(ARGS)

transformer: $(VENV)/has-demo
	$(BIN)/python examples/transformer.py $(ARGS)

deblur: $(VENV)/has-demo
	$(BIN)/python examples/deblur.py $(ARGS)

PYTEST = -m pytest -q -n $(WORKERS) --maxprocesses 8 --ignore tests/outside --ignore tests/release

test: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-windows: | $(BIN)/pip
	VENV=$(VENV) .ci/windows-python $(PYTEST) $(ARGS)

soak: $(VENV)/has-test $(VENV)/has-onnx $(VENV)/has-bfloat16
	$(BIN)/python -m tests.soak $(ARGS)

release: $(VENV)/has-test $(VENV)/has-release
	$(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 2 tests/release $(ARGS)

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# This installs nothing: $(PYTHON) must have pytest-xdist, Hypothesis, timm and a PyTorch for CUDA.
# Its limits add up to eight minutes.
gpu-report:
	export PYTHONPATH=src PYTHONUNBUFFERED=1; { \
		timeout -s INT -k 10 170 $(PYTHON) -m pytest -q -n $(WORKERS) -m gpu tests/cuda tests/outside/cuda; \
		timeout 295 $(PYTHON) -m benchmarks cuda --rounds 2 --budget 5 --minutes 4 $(ARGS); \
	} 2>&1 | tee gpu-report.txt

api:
	$(PYTHON) docs/generate_api.py

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# has-NAME records that the project is installed with the extra NAME.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Tilewright needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
