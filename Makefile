PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
ARM ?= .venv-arm
# With i8mm, bf16 and SVE; with dot products only; and with plain NEON.
ARM_CPUS ?= max neoverse-n1 cortex-a72
ARM_TESTS ?= tests/kernels

.PHONY: demo test test-arm lint bench

demo: $(VENV)/installed
	$(BIN)/graphweld run hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

test-arm: $(ARM)/installed
	set -e; for cpu in $(ARM_CPUS); do QEMU_CPU=$$cpu PYTHONPATH=$(CURDIR)/src $(ARM)/python -m pytest -q $(ARM_TESTS); done

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/suite.py

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/installed: pyproject.toml $(VENV)/created
	$(INSTALL) .
	touch $@

$(VENV)/installed-%: pyproject.toml $(VENV)/created
	$(INSTALL) '.[$*]'
	touch $@

$(ARM)/installed: pyproject.toml tests/make_arm_python.sh
	PYTHON=$(PYTHON) tests/make_arm_python.sh $(ARM)
	touch $@
