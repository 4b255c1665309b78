/* Walks a program's commands on each thread. */
#include "runtime.h"

#include <stdbool.h>

#include "kernel.h"

/* An exported library defines OT_THREADS, and OT_ONLY_ISA as the one table of kernels that it holds. */
#if defined(OT_THREADS) && OT_THREADS == 1
struct ot_barrier {
  char unused;
};
#define ot_barrier_wait(barrier, thread, threads) ((void)0)
#define ot_parallel(threads, job, argument) false
#else
#include "pool.h"
#endif

static const struct ot_kernels *kernels_for(int64_t index) {
#ifdef OT_ONLY_ISA
  return index >= 0 ? &OT_ONLY_ISA : NULL;
#else
  if (index == 0) return &ot_baseline;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (index == 1 && avx2) return &ot_avx2;
  if (index == 2 && avx2 && __builtin_cpu_supports("avx512bw")) return &ot_avx512;
#elif defined(__aarch64__)
  if (index == 1) return &ot_neon;
#endif
  return NULL;
#endif
}

const struct ot_isa_info *ot_isa(int64_t index) {
  const struct ot_kernels *kernels = kernels_for(index);
  return kernels ? &kernels->info : NULL;
}

const char *ot_kernel_names(void) {
#define NAME(kernel) #kernel " "
  return OT_KERNELS(NAME);
}

/* Denormals cost up to a hundred cycles each, and decaying optimizer state is full of them. */
#if defined(__x86_64__)
#include <xmmintrin.h>
enum { FLUSH_DENORMALS = 0x8040 };
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { FLUSH_DENORMALS = 1 << 24 };
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
enum { FLUSH_DENORMALS = 0 };
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) { (void)mode; }
#endif

struct execution {
  const struct ot_program *program;
  const struct ot_kernels *kernels;
  const struct ot_region *regions;
  int64_t first, end;
  uint64_t float_mode;
  struct ot_lookup *lookup;
  atomic_bool not_finite, out_of_range;
};

/* The threads that share each command of a section, as one of them sees it. */
struct crew {
  struct ot_barrier *barrier;
  int thread, threads, replica;
};

static void synchronize(struct crew crew) {
  if (crew.threads > 1) ot_barrier_wait(crew.barrier, crew.thread, crew.threads);
}

static void run_command(struct execution *run, const struct ot_command *command, struct crew crew,
                        int64_t micro_batch) {
  bool shared = command->thread == OT_ALL_THREADS;
  if (!shared && command->thread != crew.thread) return;
  struct call call = {
      .parameters = command->places + command->tensors,
      .thread = shared ? crew.thread : 0,
      .threads = shared ? crew.threads : 1,
      .replicas = run->program->replicas,
      .not_finite = &run->not_finite,
      .out_of_range = &run->out_of_range,
      .lookup = run->lookup,
  };
  for (int64_t i = 0; i < command->tensors; i++) {
    struct ot_place place = command->places[i];
    if (place.region == OT_NO_REGION) continue;
    struct ot_region region = run->regions[place.region];
    if (i == 0) call.replica_stride = region.replica_stride / (int64_t)sizeof(float);
    int64_t address =
        region.base + crew.replica * region.replica_stride + micro_batch * region.micro_batch_stride;
    call.tensors[i] = (float *)(uintptr_t)(address + place.offset);
  }
  run->kernels->table[command->kernel](&call);
}

/* Ends with all of the crew's work done. */
static void run_section(struct execution *run, enum ot_section section, struct crew crew,
                        int64_t micro_batch) {
  const struct ot_program *program = run->program;
  int64_t at = program->starts[section], end = program->starts[section + 1];
  if (at == end) return;
  while (at < end) {
    const struct ot_command *command = (const void *)(program->commands + at);
    if (command->barrier) synchronize(crew);
    run_command(run, command, crew, micro_batch);
    at += command->words;
  }
  synchronize(crew);
}

static void run_thread(void *argument, int thread, struct ot_barrier *barriers) {
  struct execution *run = argument;
  int threads = (int)run->program->threads, replicas = (int)run->program->replicas;
  int width = threads / replicas;
  struct crew all = {barriers, thread, threads, 0};
  struct crew own = {width > 1 ? barriers + 1 + thread / width : NULL, thread % width, width, thread / width};
  uint64_t mode = float_mode();
  set_float_mode(run->float_mode);
  run_section(run, OT_PROLOGUE, all, 0);
  for (int64_t micro_batch = run->first; micro_batch < run->end; micro_batch++) {
    if (micro_batch % replicas == own.replica) run_section(run, OT_BODY, own, micro_batch);
  }
  if (replicas > 1) synchronize(all);
  run_section(run, OT_EPILOGUE, all, 0);
  bool updates = !atomic_load(&run->not_finite) && !atomic_load(&run->out_of_range);
  synchronize(all); /* All must decide alike, even if the update holds a check of its own. */
  if (updates) run_section(run, OT_UPDATE, all, 0);
  set_float_mode(mode);
}

int ot_run(const struct ot_program *program, const struct ot_region *regions, int64_t first, int64_t end,
           struct ot_lookup *lookup) {
  struct execution run = {
      program, kernels_for(program->isa), regions, first, end, float_mode() | FLUSH_DENORMALS, lookup, false, false,
  };
  if (program->threads == 1) {
    run_thread(&run, 0, NULL);
  } else if (!ot_parallel((int)program->threads, run_thread, &run)) {
    return OT_NO_THREADS;
  }
  if (atomic_load(&run.out_of_range)) return OT_OUT_OF_RANGE;
  return atomic_load(&run.not_finite) ? OT_NOT_FINITE : OT_OK;
}
