/* Accumulation, the finite check and the optimizers' updates. Tensors come in the order of the operations'.
 */
#pragma once
#include "loop.h"

static void accumulate_kernel(const struct call *call) {
  struct range own = share(call, *(const int64_t *)call->parameters, CACHE_LINE);
  float *total = call->tensors[0];
  const f32 *x = call->tensors[1];
  bool keep = *call->tensors[2] != 0;
  FOR_VECTORS(i, n, own.first, own.end, {
    store_first(total + i, keep ? load_first(total + i, n) + load_first(x + i, n) : load_first(x + i, n), n);
  });
}

/* Returns NaN if the square of an element of the sum is not finite, and otherwise zero. */
INLINE float add_replicas(float *total, struct range own, isize replicas, isize stride) {
  vi32 faults = {0};
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 sum = load_first(total + i, n);
    for (isize replica = 1; replica < replicas; replica++) sum += load_first(total + replica * stride + i, n);
    if (replicas > 1) store_first(total + i, sum, n);
    faults |= (vi32)(sum * sum * 0);
  });
  return lane_sum((vf32)faults);
}

/* Sums the replicas, checks that the result is finite, or both in one pass. */
static void sum_replicas_kernel(const struct call *call) {
  const struct {
    int64_t count, sums, checks;
  } *p = call->parameters;
  struct range own = share(call, p->count, CACHE_LINE);
  float *total = call->tensors[0];
  isize replicas = p->sums ? call->replicas : 1, stride = call->replica_stride;
  float fault = replicas == 1   ? add_replicas(total, own, 1, stride)
                : replicas == 2 ? add_replicas(total, own, 2, stride)
                             : add_replicas(total, own, replicas, stride);
  if (p->checks && isnan(fault)) atomic_store(call->not_finite, true);
}

static void sgd_kernel(const struct call *call) {
  struct range own = share(call, *(const int64_t *)call->parameters, CACHE_LINE);
  float *w = call->tensors[0], rate = *call->tensors[2];
  const f32 *g = call->tensors[1];
  FOR_VECTORS(i, n, own.first, own.end,
              store_first(w + i, load_first(w + i, n) - rate * load_first(g + i, n), n));
}

static void momentum_kernel(const struct call *call) {
  const struct {
    int64_t count, nesterov;
    double momentum;
  } *p = call->parameters;
  struct range own = share(call, p->count, CACHE_LINE);
  float *w = call->tensors[0], *v = call->tensors[1], rate = *call->tensors[3], momentum = (float)p->momentum;
  const f32 *g = call->tensors[2];
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 gradient = load_first(g + i, n), velocity = momentum * load_first(v + i, n) + gradient;
    store_first(v + i, velocity, n);
    store_first(w + i,
                load_first(w + i, n) - rate * (p->nesterov ? gradient + momentum * velocity : velocity), n);
  });
}

static void adam_kernel(const struct call *call) {
  const struct {
    int64_t count;
    double beta1, beta2, epsilon, decay;
  } *p = call->parameters;
  struct range own = share(call, p->count, CACHE_LINE);
  float *w = call->tensors[0], *m = call->tensors[1], *v = call->tensors[2];
  const f32 *g = call->tensors[3];
  double rate = *call->tensors[4], t = *call->tensors[5];
  float step = (float)(rate * sqrt(1 - pow(p->beta2, t)) / (1 - pow(p->beta1, t)));
  float gain1 = (float)(1 - p->beta1), gain2 = (float)(1 - p->beta2);
  float epsilon = (float)p->epsilon, shrink = (float)(rate * p->decay);
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 gradient = load_first(g + i, n), weight = load_first(w + i, n);
    vf32 mean = load_first(m + i, n), square = load_first(v + i, n);
    mean += gain1 * (gradient - mean);
    square += gain2 * (gradient * gradient - square);
    store_first(m + i, mean, n);
    store_first(v + i, square, n);
    store_first(w + i, weight - shrink * weight - step * mean / (VECTOR_SQRT(square) + epsilon), n);
  });
}

static void rmsprop_kernel(const struct call *call) {
  const struct {
    int64_t count;
    double rho, epsilon;
  } *p = call->parameters;
  struct range own = share(call, p->count, CACHE_LINE);
  float *w = call->tensors[0], *v = call->tensors[1], rate = *call->tensors[3];
  const f32 *g = call->tensors[2];
  float gain = (float)(1 - p->rho), epsilon = (float)p->epsilon;
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 gradient = load_first(g + i, n), square = load_first(v + i, n);
    square += gain * (gradient * gradient - square);
    store_first(v + i, square, n);
    store_first(w + i, load_first(w + i, n) - rate * gradient / VECTOR_SQRT(square + epsilon), n);
  });
}

static void lion_kernel(const struct call *call) {
  const struct {
    int64_t count;
    double beta1, beta2, decay;
  } *p = call->parameters;
  struct range own = share(call, p->count, CACHE_LINE);
  float *w = call->tensors[0], *m = call->tensors[1], rate = *call->tensors[3];
  const f32 *g = call->tensors[2];
  float beta1 = (float)p->beta1, gain1 = (float)(1 - p->beta1), gain2 = (float)(1 - p->beta2);
  float decay = (float)p->decay;
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 gradient = load_first(g + i, n), weight = load_first(w + i, n), mean = load_first(m + i, n);
    vf32 blend = beta1 * mean + gain1 * gradient;
    vf32 direction = where(blend > 0, splat(1), where(blend < 0, splat(-1), blend));
    store_first(m + i, mean + gain2 * (gradient - mean), n);
    store_first(w + i, weight - rate * (direction + decay * weight), n);
  });
}
