#include "kernel.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define ISA neon
#define LANES 4
#define REGISTERS 32
#define ELEMENTS_AHEAD 4 /* The registers that the largest tile leaves. */
#define VECTOR_MAX vmaxq_f32
#define VECTOR_MIN vminq_f32
#define VECTOR_SQRT vsqrtq_f32
#define LANE_SUM vaddvq_f32
/* gcc turns the portable form into a load for each element. */
#define INTERLEAVE(a, b, half) ((half) ? vzip2q_f32(a, b) : vzip1q_f32(a, b))
#define WIDEN_BYTES(p) vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_s32(vdup_n_s32(word_at(p))))))
#define WIDEN_SHORTS(p) vmovl_u16(vreinterpret_u16_u8(vld1_u8(p)))
#define LOAD_HALVES(p) vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)))
#define SPLAT_HALF(bits) vcvt_f32_f16(vreinterpret_f16_s16(vdup_n_s16(bits)))
#define LOOK_UP(table, v) vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)(v))
#include "kernels/all.h"
#endif
