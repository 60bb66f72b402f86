# Each target sets up .venv by itself, with the interpreter that .python-version names.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint docs wheel-check speed

demo: $(READY)
	$(BIN)/eegdrive demo

test: $(READY)
	$(BIN)/pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/typer eegdrive_bids.cli.app utils docs --name eegdrive --title Commands --output docs/commands.md
	$(BIN)/mkdocs build --strict

wheel-check: $(READY)
	$(BIN)/python .ci/check_wheel.py

speed: $(READY)
	$(BIN)/python benchmarks/speed/everything.py $(if $(EEGMAT),--eegmat $(EEGMAT))

$(READY): pyproject.toml .venv/.python-$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv/.python-$(PYTHON_VERSION):
	@$(PYTHON) -V 2>&1 | grep -q "^Python $(PYTHON_VERSION)\." || { echo "Python $(PYTHON_VERSION) is required: install it with 'uv python install $(PYTHON_VERSION)' or from python.org, or run 'make PYTHON=/path/to/python$(PYTHON_VERSION)'." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	touch $@
