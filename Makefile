VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .

# A stack is eight or so Python processes, and each starts sooner from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install servers constraints bench chaos
.NOTPARALLEL:

demo: servers
	$(BIN)/efface demo

test: install servers
	@scripts/install-system-packages scripts/test-packages.txt
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The long fault run. For a shorter one: make chaos ARGS="--faults 200 --forgets 20000 --seed 7"
chaos: install servers
	@echo iproute2 | scripts/install-system-packages
	PYTHONPATH=tests $(BIN)/python -m chaos --publish $(ARGS)

# For one suite, or your own data: make bench ARGS="own_data --data memories.jsonl"
bench: install servers
	$(BIN)/python -m benchmarks --scale full --report $(ARGS)

# Efface with its development tools.
install: $(VENV)/installed

# Efface with Postgres and Redis: all that it needs to run.
servers: $(VENV)/runnable
	@$(BIN)/python scripts/missing_servers.py | scripts/install-system-packages

# Pin every dependency to the latest release that fits pyproject.toml.
constraints: | $(BIN)/python
	$(BIN)/python scripts/pin_dependencies.py

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) --group dev
	@touch $@ $(VENV)/runnable

$(VENV)/runnable: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL)
	@touch $@

$(BIN)/python:
	@scripts/create-venv $(VENV)
