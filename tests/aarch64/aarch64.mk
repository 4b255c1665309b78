# The whole package on aarch64, under qemu-user: Debian's Python builds the wheel, installs it, and runs the tests.
# Needs a Debian host with gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user. Only this folder is written.
AARCH64 ?= build/aarch64
ARM := $(abspath $(AARCH64))
ARM_PYTHON := $(ARM)/env/bin/python
ARM_PACKAGES := pip setuptools pytest ai-edge-litert circle-schema gguf jax onnx onnxruntime optax scipy

# The host's package sources, with lists and a record of installed packages of its own.
ARM_APT := apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
  -o Dir::State=$(ARM)/apt -o Dir::State::status=$(ARM)/apt/status -o Dir::Cache=$(ARM)/apt
# The emulator prefers the root's files to the host's. ONNX Runtime crashes on the description of an x86 processor.
ARM_CPUINFO := processor: %s\nCPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\nCPU part: 0xd03\nCPU revision: 0\n\n

$(ARM)/root/.unpacked:
	rm -rf $(ARM)/apt $(@D) && mkdir -p $(ARM)/apt/lists/partial $(ARM)/apt/archives/partial $(@D)/usr/lib
	touch $(ARM)/apt/status
	$(ARM_APT) update
	$(ARM_APT) install --download-only --no-install-recommends python3 libstdc++6
	ln -s usr/lib $(@D)/lib
	for package in $(ARM)/apt/archives/*.deb; do \
	  dpkg-deb --fsys-tarfile $$package | tar -x --keep-directory-symlink -C $(@D) || exit; done
	rm -r $(ARM)/apt
	mkdir -p $(@D)/proc && printf '$(ARM_CPUINFO)' $$(seq 0 $$(($$(nproc --all) - 1))) >$(@D)/proc/cpuinfo
	@touch $@

# Rewritten only when it differs, since most edits of pyproject.toml leave the environment as it is.
$(ARM)/requirements.txt: pyproject.toml tests/aarch64/aarch64.mk | $(ARM)/root/.unpacked
	@$(PYTHON) -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], *sys.argv[1:], sep="\n")' \
	  $(ARM_PACKAGES) <$< >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

# A virtual environment whose python is a script, so that `sys.executable` starts a child under the emulator too.
$(ARM)/env/.installed: $(ARM)/root/.unpacked $(ARM)/requirements.txt
	rm -rf $(@D) && mkdir -p $(@D)/bin
	echo 'home = $(ARM)/root/usr/bin' >$(@D)/pyvenv.cfg
	printf '#!/bin/sh\nexec qemu-aarch64 -L %s -0 "$$0" %s/usr/bin/python3 "$$@"\n' $(ARM)/root $(ARM)/root >$(ARM_PYTHON)
	chmod +x $(ARM_PYTHON)
	version=$$(readlink $(ARM)/root/usr/bin/python3 | tr -d a-z) && \
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --only-binary :all: --python-version $$version \
	  $(foreach glibc,2014 _2_27 _2_28,--platform manylinux$(glibc)_aarch64) \
	  --no-warn-conflicts --target $(@D)/lib/python$$version/site-packages --requirement $(ARM)/requirements.txt
	@touch $@

# The emulated pip starts the cross-compiler, which has the name of Debian's own compiler on aarch64.
ARM_SOURCES := $(shell find onert_train -type f ! -name '*.pyc' ! -name '*.so') setup.py pyproject.toml MANIFEST.in README.md
ARM_PIP := env -u PYTHONPATH $(ARM_PYTHON) -m pip --quiet --disable-pip-version-check

$(ARM)/wheel/.installed: $(ARM)/env/.installed $(ARM_SOURCES)
	rm -rf $(@D) && mkdir -p $(@D)/source
	@cp --parents $(ARM_SOURCES) $(@D)/source
	CPPFLAGS="$(WARNINGS)" $(ARM_PIP) wheel --no-deps --no-build-isolation --wheel-dir $(@D) $(@D)/source
	$(ARM_PIP) install --no-deps --no-compile --force-reinstall $(@D)/*.whl
	@touch $@

# In a folder without the package's source, so that the installed wheel is what is imported.
ARM_RUN := cd $(ARM)/tests && env -u PYTHONPATH CC=aarch64-linux-gnu-gcc
AARCH64_TESTS ?= -p tests.aarch64.quick @tests/aarch64/quick.txt
ARM_CASES := $(abspath $(wildcard ../shared/check_cases.py))

# The Cortex-A53 has only Armv8.0, so it stops at any newer instruction that is used without asking.
.PHONY: test-aarch64
test-aarch64: $(ARM)/wheel/.installed
	mkdir -p $(ARM)/tests && ln -sf $(abspath tests recipes pyproject.toml) $(ARM)/tests
	$(ARM_RUN) QEMU_CPU=cortex-a76 $(ARM_PYTHON) -m pytest $(AARCH64_TESTS)
	$(ARM_RUN) QEMU_CPU=max,pauth=off $(ARM_PYTHON) -m pytest --quiet -k neon tests/backends/native/test_bfloat16.py
	$(ARM_RUN) QEMU_CPU=cortex-a53 $(ARM_PYTHON) -m pytest --quiet -k neon tests/backends/native/test_integer.py::test_convolutions
	$(ARM_RUN) QEMU_CPU=cortex-a53 $(ARM_PYTHON) tests/wheel_smoke.py
	$(if $(ARM_CASES),$(ARM_RUN) QEMU_CPU=cortex-a53 $(ARM_PYTHON) $(ARM_CASES))
