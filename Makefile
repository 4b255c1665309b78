# Each target sets up what it needs in .venv, and again when the project's build inputs change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find onert_train -name '*.[ch]')

.PHONY: demo cortex-m test lint docs tools builds oldest oldest-base

demo: $(VENV)/.installed
	$(BIN)/python recipes/train.py --epochs 3

# Trains on an emulated Cortex-M4: make cortex-m MODEL=kws_int8.tflite DATA=clips FLAGS="--front-end mlperf-kws"
cortex-m: tools
	$(BIN)/python -m recipes.cortex_m $(if $(MODEL),--model "$(MODEL)") $(if $(DATA),--data "$(DATA)") \
		$(if $(TEST),--test "$(TEST)") $(FLAGS)

include tests/backends/native/builds.mk
include tests/aarch64/aarch64.mk

# Those whose tools are installed. A build that is named, as in `make test BUILDS=neon`, is never skipped.
ifeq ($(origin BUILDS) $(if $(filter test builds,$(MAKECMDGOALS)),wanted),undefined wanted)
BUILDS := $(strip $(foreach build,$(ALL_BUILDS),$(call can_build,$(build))))
$(foreach build,$(filter-out $(BUILDS),$(ALL_BUILDS)),$(info Skipping the $(build) build: it needs $($(build).needs)))
endif

builds: $(addprefix $(DRIVERS)/,$(BUILDS))

tools: $(VENV)/.installed-test

test: tools builds
	TEST_BUILDS="$(BUILDS)" $(BIN)/python -m pytest --numprocesses auto

# The oldest versions that pyproject.toml allows, laid over .venv. They have wheels for Python 3.11 and 3.12.
OLDEST := $(VENV)/oldest
# The tests' own packages that must suit the oldest NumPy.
base.companions := ml_dtypes pandas

oldest-base: tools $(OLDEST)/base/.installed
	PYTHONPATH=$(OLDEST)/base $(BIN)/python -m pytest -k "not parquet" tests/data/test_table_files.py \
		tests/formats/test_checkpoint.py tests/formats/test_quantized_tflite.py tests/formats/test_quantized_onnx.py

oldest: oldest-base $(OLDEST)/extras/.installed
	PYTHONPATH=$(OLDEST)/base $(BIN)/python -m pytest --numprocesses auto -k "not parquet and not xla" \
		tests/data tests/cli/test_train_command.py tests/cli/test_predict.py tests/training/test_loop.py \
		tests/adapt/test_lora.py tests/training/test_metrics.py tests/training/test_provenance.py
	PYTHONPATH=$(OLDEST)/extras $(BIN)/python -m pytest --numprocesses auto tests/optimizers/test_from_optax.py \
		tests/data/test_images.py tests/data/test_table_files.py tests/observers/test_minmax.py \
		tests/cli/test_verify.py tests/federated/test_client.py

$(OLDEST)/%/.installed: pyproject.toml .ci/oldest.py | $(VENV)/.installed-test
	rm -rf $(@D) && mkdir -p $(@D)
	$(BIN)/python .ci/oldest.py $* >$(@D)/pins.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts --only-binary :all: \
		--target $(@D) --requirement $(@D)/pins.txt $($*.companions)
	@touch $@

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: tools
	$(BIN)/python -m recipes.manual
	$(BIN)/python -m tests.formats.onnx.test_node_cases

# pip is made last, so a half-made environment does not count.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-test: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[test]"
	@touch $@ $(VENV)/.installed
