# Each target makes the environment it needs. VENV and PINS select other versions:
#   make test VENV=.venv-oldest PINS="torch==2.11.0 'numpy<2.4'"
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-sanitized lint

demo: $(VENV)/.installed
	$(BIN)/python -m fusepass demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# The C++ kernels' own tests, under AddressSanitizer and UndefinedBehaviorSanitizer.
test-sanitized: $(VENV)/.dev
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/python -m pytest -m "not slow" tests/cpu_kernels --ignore tests/cpu_kernels/test_compiler.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# pip reads dependency groups from 25.1 on.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --group dev $(PINS)
	touch $@
