#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx512
#define TARGET "avx512f,avx2,fma"
#define LANES 16
#define REGISTERS 32
#define VECTOR_MAX _mm512_max_ps
#define VECTOR_MIN _mm512_min_ps
#define VECTOR_SQRT _mm512_sqrt_ps
#define LOAD_FIRST(p, n) _mm512_maskz_loadu_ps((__mmask16)((1u << (n)) - 1), p)
#define STORE_FIRST(p, v, n) _mm512_mask_storeu_ps(p, (__mmask16)((1u << (n)) - 1), v)
#include "kernels/all.h"
#endif
