#include "kernel.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define ISA neon
#define LANES 4
#define REGISTERS 32
#define VECTOR_MAX vmaxq_f32
#define VECTOR_MIN vminq_f32
#define VECTOR_SQRT vsqrtq_f32
#include "kernels/all.h"
#endif
