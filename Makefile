PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNTIME := $(VENV)/.runtime
INSTALLED := $(VENV)/.installed

# uv installs ten times as fast as pip, but would ignore a package index that pip is set to use.
PIP := $(BIN)/python -m pip --disable-pip-version-check
define install
	@if $(PIP) config list | grep -E '(index-url|no-index)=' >/dev/null; then $(PIP) install --quiet -c constraints.txt -e "$(1)"; \
	else $(PIP) install --quiet uv && $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt -e "$(1)"; fi
endef

.PHONY: help install demo test test-acceptance test-slow test-llama lint format chaos bench bench-docs constraints

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) ## Set up .venv (every other target does this by itself)

demo: $(RUNTIME) ## Watch a task survive the death of its worker and its sandbox
	@$(BIN)/outlast demo

test: $(INSTALLED) ## Run the tests against real Temporal, MinIO and bubblewrap
	$(BIN)/pytest -n auto --maxprocesses 8 -m "not slow and not acceptance and not llama" $(ARGS)

test-acceptance: $(INSTALLED) ## Run whole jobs, end to end
	$(BIN)/pytest -n auto --maxprocesses 8 -m acceptance --timeout 900 $(ARGS)

test-slow: $(INSTALLED) ## Run the tests that take minutes
	$(BIN)/pytest -m "slow and not llama" --timeout 1800 $(ARGS)

test-llama: $(INSTALLED) ## Run the tests against a real model server
	$(call install,.[test-llama])
	$(BIN)/pytest -m llama --timeout 1800 $(ARGS)

lint: $(INSTALLED) ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p outlast
	$(BIN)/lint-imports

format: $(INSTALLED) ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

chaos: $(INSTALLED) ## Run tasks while killing things at random
	$(BIN)/python -m tests.chaos $(ARGS)

bench: $(INSTALLED) ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

bench-docs: $(INSTALLED) ## Write the latest benchmark results into the docs
	$(BIN)/python -m benchmarks.publish

# bracex is left free: its current release needs Python 3.11.5, and Debian 12 has 3.11.2.
# cbor2 and cryptography are left free on Intel Macs, for which their current releases have no wheels.
constraints: $(INSTALLED) ## Pin what is installed in .venv
	$(BIN)/python -m pip list --format freeze $(addprefix --exclude=,outlast pip setuptools uv bracex) \
		| sed -E '/^(cbor2|cryptography)==/s/$$/; sys_platform != "darwin" or platform_machine != "x86_64"/' > constraints.txt
	@touch $(RUNTIME) $(INSTALLED)

$(RUNTIME): constraints.txt | $(BIN)/pip
	@echo "Installing Outlast into $(VENV)" >&2
	$(call install,.)
	@touch $@

$(INSTALLED): constraints.txt | $(BIN)/pip
	@echo "Installing Outlast and its development tools into $(VENV)" >&2
	$(call install,.[dev])
	@touch $(RUNTIME) $@

# Debian and Ubuntu ship Python without ensurepip; there the system's pip fills the environment.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Outlast needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) >/dev/null 2>&1 || \
		{ $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; } || \
		{ echo "$(PYTHON) cannot make a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv" >&2; exit 1; }
