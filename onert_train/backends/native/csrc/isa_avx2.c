#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx2
#define TARGET "avx2,fma,f16c" /* F16C is older than the other two, and every CPU with them has it. */
#define LANES 8
#define REGISTERS 16
#define VECTOR_MAX _mm256_max_ps
#define VECTOR_MIN _mm256_min_ps
#define VECTOR_SQRT _mm256_sqrt_ps
/* Masked stores are left out: on AMD cores they are slower than a loop. */
#define LOAD_FIRST(p, n) _mm256_maskload_ps(p, (__m256i)first_lanes(n))
#define WIDEN_BYTES(p) _mm256_cvtepu8_epi32(_mm_loadl_epi64(p))
#define WIDEN_SHORTS(p) _mm256_cvtepu16_epi32(_mm_loadu_si128(p))
#define LOAD_HALVES(p) _mm256_cvtph_ps(_mm_loadu_si128(p))
#define SPLAT_HALF(bits) _mm256_cvtph_ps(_mm_set1_epi16(bits))
#define LOOK_UP(table, v) _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)(v))
#include "kernels/all.h"
#endif
