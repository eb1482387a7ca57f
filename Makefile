PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks get a network of their own, with only loopback, where the system allows that.
ISOLATED := .ci/isolated

export DO_NOT_TRACK := 1
export PREFECT_SERVER_ANALYTICS_ENABLED := false
export PYTEST_ADDOPTS

.PHONY: demo test test-slow lint bench constraints

demo: .venv/.flows
	$(BIN)/prefect-spot demo

test: .venv/.dev
	$(ISOLATED) $(BIN)/pytest -n 2 -m "not slow"

test-slow: .venv/.dev
	$(ISOLATED) $(BIN)/pytest -n 2 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(ISOLATED) $(BIN)/python benchmarks/preemption.py
	$(BIN)/python benchmarks/planning.py

# Pins the versions that are installed now.
constraints: .venv/.dev .venv/.bench
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[flows,$*]"
	touch $@
