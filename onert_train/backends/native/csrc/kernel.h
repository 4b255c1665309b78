/* What a kernel is given, and the table of kernels that each instruction set fills. */
#ifndef OT_KERNEL_H
#define OT_KERNEL_H

#include <stdatomic.h>
#include <stddef.h>

#include "runtime.h"

/* An exported library lists only those that it uses. */
#ifndef OT_KERNELS
/* clang-format off */
#define OT_KERNELS(X) \
  X(gemm) X(pack) X(pad_image) X(depthwise) X(depthwise_filter_gradient) \
  X(winograd) X(winograd_filter_gradient) \
  X(moment_parts) X(gradient_parts) X(join_parts) X(batch_norm) X(batch_norm_gradient) \
  X(resample) X(concat) X(depthwise_gradients) \
  X(add_partial_sums) X(dot_products) \
  X(max_pool) X(max_pool_gradient) X(average_pool) X(average_pool_gradient) \
  X(fill) X(copy) X(add) X(subtract) X(multiply) X(divide) X(negate) X(absolute) X(sign) X(square_root) \
  X(exponential) X(logarithm) X(sigmoid) X(softplus) X(clip) X(clip_gradient) \
  X(tanh) X(erf) X(sine) X(cosine) X(floor) X(round) X(maximum) X(minimum) X(power) X(prelu) X(atan2) \
  X(chain) X(silu) X(gelu) X(tanh_gelu) X(hard_swish) X(leaky_relu) X(remainder) X(modulo) \
  X(scalar) X(transpose) X(gather) X(scatter_add) X(argmax) X(max_columns) X(max_rows) \
  X(normalize) X(normalize_gradient) X(softmax_gradient) X(dropout_mask) \
  X(attention) X(attention_gradient) X(rope) X(swiglu) X(swiglu_gradient) \
  X(recurrent) X(recurrent_gradient) \
  X(take_scored_rows) X(softmax_chunk) X(put_scored_rows) \
  X(sum_columns) X(sum_rows) X(softmax) \
  X(one_hot) X(same_argmax) X(is_argmax) X(cross_entropy) X(cross_entropy_gradient) \
  X(to_16_bits) X(from_16_bits) X(adam_8_bit) \
  X(bfloat_gemm) \
  X(quantize) X(integer_add) X(integer_pool) X(integer_layer) X(integer_pack) X(integer_gemm) X(integer_depthwise) \
  X(dequantize) X(fake_quantize) X(fake_quantize_gradient) X(fake_half) \
  X(decode) X(stored_gather) X(stored_matmul) X(stored_matmul_transposed) X(evict) \
  X(accumulate) X(sum_replicas) X(sgd) X(momentum) X(adam) X(rmsprop) X(lion)
/* clang-format on */
#endif

/* A float at any address. Constants are read where they lie in the file, and ONNX does not align them. */
typedef float f32 __attribute__((aligned(1)));

/* One thread's part in one command. Kernels neither allocate nor wait for other threads. */
struct call {
  f32 *tensors[OT_MAX_TENSORS]; /* Those written come first; NULL where absent. */
  const void *parameters;
  ptrdiff_t thread, threads;
  ptrdiff_t replicas, replica_stride; /* Of the first tensor, in floats. */
  atomic_bool *not_finite, *out_of_range;
  struct ot_lookup *lookup; /* Written by the thread that sets `out_of_range`. */
};

struct ot_kernels {
  struct ot_isa_info info;
  void (*const *table)(const struct call *);
};

extern const struct ot_kernels ot_baseline, ot_avx2, ot_avx512, ot_neon;

#endif
