#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx2
#define TARGET "avx2,fma"
#define LANES 8
#define REGISTERS 16
#define VECTOR_MAX _mm256_max_ps
#define VECTOR_MIN _mm256_min_ps
#define VECTOR_SQRT _mm256_sqrt_ps
/* Masked stores are left out: on AMD cores they are slower than a loop. */
#define LOAD_FIRST(p, n) _mm256_maskload_ps(p, (__m256i)first_lanes(n))
#include "kernels/all.h"
#endif
