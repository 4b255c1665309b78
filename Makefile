# Each target sets up what it needs in .venv, and again when the project's build inputs change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find onert_train -name '*.[ch]')

.PHONY: demo test lint tools builds

demo: $(VENV)/.installed
	$(BIN)/python recipes/train.py --epochs 3

include tests/backends/native/builds.mk

# Those whose tools are installed. A build that is named, as in `make test BUILDS=neon`, is never skipped.
ifeq ($(origin BUILDS) $(if $(filter test builds,$(MAKECMDGOALS)),wanted),undefined wanted)
BUILDS := $(strip $(foreach build,$(ALL_BUILDS),$(call can_build,$(build))))
$(foreach build,$(filter-out $(BUILDS),$(ALL_BUILDS)),$(info Skipping the $(build) build: it needs $($(build).needs)))
endif

builds: $(addprefix $(DRIVERS)/,$(BUILDS))

tools: $(VENV)/.installed-test

test: tools builds
	TEST_BUILDS="$(BUILDS)" $(BIN)/python -m pytest --numprocesses auto

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip is made last, so a half-made environment does not count.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-test: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	@touch $@ $(VENV)/.installed
