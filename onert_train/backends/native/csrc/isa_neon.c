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
/* The first of each pair, then the second, in one register that a tile's rows share. */
#define UNZIP(w) vshrn_high_n_s32(vmovn_s32(w), w, 16)
#define ADD_PAIRS(sums, x, w)                                                                      \
  vmlal_high_laneq_s16(vmlal_laneq_s16(sums, vget_low_s16(UNZIP(w)), (int16x8_t)(x), 0), UNZIP(w), \
                       (int16x8_t)(x), 1)
#define ROUND_TO_BYTES(a, b, zero, lowest)                                                          \
  vmax_u8(vqmovun_s16(vqaddq_s16(vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b)), \
                                 vdupq_n_s16((int16_t)(zero)))),                                    \
          vdup_n_u8((uint8_t)(lowest)))
#if defined(__ARM_FEATURE_DOTPROD) || defined(__linux__)
/* Not the intrinsic, which older compilers declare only if the whole file may use it. All lanes of x are
 * alike. */
#define ADD_QUADS(sums, x, w)                                                   \
  __extension__({                                                               \
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(w), "w"((x)[0])); \
    sums;                                                                       \
  })
#define QUADS_OFFSET 128
#if defined(__ARM_FEATURE_DOTPROD)
#define QUADS_TARGET
#define HAS_QUADS() true
#else
#include <sys/auxv.h>
#ifdef __clang__
#define QUADS_TARGET __attribute__((target("dotprod")))
#else
#define QUADS_TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define HAS_QUADS() (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
#endif
#ifdef __linux__
#include <sys/auxv.h>
#define ADD_BFLOATS(sums, x, w) \
  __extension__({ __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(x), "w"(w)); sums; })
#ifdef __clang__
#define BFLOATS_TARGET __attribute__((target("bf16")))
#else
#define BFLOATS_TARGET __attribute__((target("arch=armv8.2-a+bf16")))
#endif
#define HAS_BFLOATS() (getauxval(AT_HWCAP2) & 1 << 14) /* HWCAP2_BF16, which older headers lack. */
#endif
#include "kernels/all.h"
#endif
