# Builds of the C that Python cannot load. Each holds one instruction set and driver.c, and the tests that use the
# `isa` fixture run on it.
ALL_BUILDS := neon asan asan-wide tsan
CSRC := onert_train/backends/native/csrc
DRIVERS := build/drivers
WARNINGS := -Wall -Wextra -Wvla -Werror

# The same optimisation as setup.py, since this is the code that devices run.
neon.compile := aarch64-linux-gnu-gcc -O2 -static
neon.isa := neon
neon.run := qemu-aarch64
neon.needs := gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user

# Unoptimised, because instrumented and unrolled kernels take far longer to compile than these tests to run.
asan.compile := clang -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all
asan.isa := $(if $(shell grep -sqw avx2 /proc/cpuinfo && echo yes),avx2,baseline)
asan.needs := clang and libclang-rt-dev

# The vectors and tiles of AVX-512, on any CPU.
asan-wide.compile := $(asan.compile) -DLANES=16 -DREGISTERS=32 -Wno-psabi
asan-wide.isa := baseline
asan-wide.needs := $(asan.needs)

tsan.compile := clang -gline-tables-only -fsanitize=thread -DCALLERS=2
tsan.isa := $(asan.isa)
tsan.run := env TSAN_OPTIONS=halt_on_error=1
tsan.needs := $(asan.needs)

# The VNNI and BF16 instructions that the ISA files name, emulated by SIMDe. These builds run only where BUILDS names them.
primitives = $(shell sed -En "s/^.define (ADD_(PAIRS|QUADS|BFLOATS)\(sums, x, w\)) (.*)/'-D\1=\3'/p" $(CSRC)/isa_$1.c \
  | sed -E 's/\b_(mm|_m)/simde&/g; s/_avx_/_/')
SIMDE := -D_POSIX_C_SOURCE=200809L -include simde/x86/avx512.h -DQUADS_TARGET= -DQUADS_OFFSET=0 '-DHAS_QUADS()=1'
avx512-vnni.compile = $(asan-wide.compile) $(SIMDE) $(call primitives,avx512) -DBFLOATS_TARGET= '-DHAS_BFLOATS()=1'
avx512-vnni.isa := baseline
avx-vnni.compile = $(asan.compile) -DLANES=8 -DREGISTERS=16 -Wno-psabi $(SIMDE) $(call primitives,avx2)
avx-vnni.isa := baseline

# Whether a build's tools can make and run an empty program.
can_build = $(shell probe=$$(mktemp) && echo 'int main(void) { return 0; }' \
  | $($1.compile) -xc - -o $$probe 2>/dev/null && $($1.run) $$probe 2>/dev/null && echo $1; rm -f $$probe)

# Every name that runtime.c looks for leads to the build's one instruction set.
ONE_ISA := $(patsubst $(CSRC)/isa_%.c,-Dot_%=ot_only,$(wildcard $(CSRC)/isa_*.c))
RUNTIME := $(filter-out $(CSRC)/isa_%,$(wildcard $(CSRC)/*.c)) tests/backends/native/driver.c

# The target is a script that starts the driver.
$(DRIVERS)/%: $(shell find $(CSRC) -name '*.[ch]') $(RUNTIME) tests/backends/native/builds.mk
	@mkdir -p $(@D)
	@echo "Compiling $* with $(firstword $($*.compile))"
	@$($*.compile) -std=c11 -pthread -ffp-contract=fast -fno-math-errno $(WARNINGS) $(ONE_ISA) -I$(CSRC) \
	  $(CSRC)/isa_$($*.isa).c $(RUNTIME) -lm -o $@.bin
	@printf '#!/bin/sh\nexec %s "$$0.bin"\n' '$($*.run)' >$@ && chmod +x $@
