/* The library's interface: it runs a list of commands on regions of memory. */
#ifndef OT_RUNTIME_H
#define OT_RUNTIME_H

#include <stdint.h>

#define OT_EXPORT __attribute__((visibility("default")))

enum { OT_MAX_TENSORS = 12, OT_ALL_THREADS = -1, OT_NO_REGION = -1 };
enum ot_status { OT_OK, OT_NOT_FINITE, OT_NO_THREADS, OT_OUT_OF_RANGE };
enum ot_section { OT_PROLOGUE, OT_BODY, OT_EPILOGUE, OT_UPDATE, OT_SECTIONS };

/* In bytes. An address is base + replica * replica_stride + micro_batch * micro_batch_stride + offset. */
struct ot_region {
  int64_t base, replica_stride, micro_batch_stride;
};

struct ot_place {
  int64_t region, offset;
};

/* Commands are made of 8-byte words. The kernel's parameters follow the places. */
struct ot_command {
  int64_t words; /* To the next command. */
  int64_t kernel;
  int64_t thread;  /* The one that runs it, or OT_ALL_THREADS. */
  int64_t barrier; /* Whether the commands before it must end first. */
  int64_t tensors;
  struct ot_place places[];
};

struct ot_program {
  int64_t isa, threads, replicas;
  int64_t starts[OT_SECTIONS + 1]; /* Of each section in `commands`, then the end. */
  int64_t commands[];
};

/* An index, and the size of the table that it is not in. */
struct ot_lookup {
  int64_t index, size;
};

/* Runs the body for the micro-batches first <= s < end, and the other sections once. With OT_OUT_OF_RANGE, fills
 * `lookup`. */
OT_EXPORT int ot_run(const struct ot_program *program, const struct ot_region *regions, int64_t first,
                     int64_t end, struct ot_lookup *lookup);

/* The kernels' names in the order of their numbers, separated by spaces. */
OT_EXPORT const char *ot_kernel_names(void);

struct ot_isa_info {
  const char *name;
  int lanes;        /* Floats in a vector. */
  int tile_vectors; /* The widest tile of a matmul. */
  int (*has_bfloats)(void); /* Whether this CPU has the dot product that `bfloat_gemm` needs. */
};

/* The instruction sets that this CPU runs, slowest first; NULL past the last. */
OT_EXPORT const struct ot_isa_info *ot_isa(int64_t index);

#endif
