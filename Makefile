PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/graphweld run hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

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
