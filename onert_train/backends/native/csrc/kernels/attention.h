/* Attention and its gradient, on one strip of queries at a time against the keys that any of them sees.
 *
 * Unless the weights are saved, only a strip's exist, so memory is linear in the length, and the gradient
 * makes them again. Queries lie along the vectors, which makes the mask and the softmax plain loops over the
 * keys. The query heads that share a key head fill a strip together. */
#pragma once
#include "loop.h"

enum { STRIP = 48 }; /* Queries. A multiple of three vectors, and of MIXED_ROWS, on every instruction set. */
enum { MIXED_ROWS = REGISTERS == 32 ? 8 : 6, MIXED_DEPTH = 112, SPARE_KEYS = 8 };

/* The tensors of both kernels. The forward one writes its result at OUT, and lacks the gradients. */
enum {
  WORKSPACE = 1,
  KEY_GRADIENT,
  VALUE_GRADIENT,
  SAVED_WEIGHTS,
  UPSTREAM,
  QUERIES,
  KEYS,
  VALUES,
  SCORE_BIAS,
  ENDS,
  POSITIONS
};

struct head_strides {
  int64_t batch, head, time;
};

struct attention_parameters {
  int64_t batch, key_heads, group, queries, keys, size;
  struct head_strides q, k, v, bias, out;
  struct head_strides dy, dk, dv, partial;
  int64_t causal, past, window, bias_replaces, zeroes_blind;
  int64_t bias_per_query;
  int64_t parts;       /* A key head's strips are dealt into so many tasks. */
  int64_t thread_size; /* Of each thread's workspace, in floats. */
  int64_t partials;    /* Where, in the workspace, later parts sum their gradients of keys and values. */
  double scale;
};

struct strip {
  const struct attention_parameters *p;
  isize sample, head;                   /* A key head. */
  const f32 *bias, *ends, *positions;   /* The sample's, or NULL. */
  float negligible;                     /* A key with no higher a bias than this has no weight. */
  isize first, count, columns;          /* Queries; and the count rounded up to vectors. */
  int32_t time[STRIP], position[STRIP]; /* Among the keys. */
  isize seen, *key;                     /* Tiles read past the last key, and find it repeated. */
  isize *key_at, query_at[STRIP];       /* Offsets, in whichever tensor is being read or written. */
  float *turned;                        /* [size, STRIP] */
  float *weights, *slopes, *biases;     /* [seen, STRIP] */
};

INLINE int32_t integer_at(const f32 *tensor, isize at) {
  int32_t value;
  memcpy(&value, tensor + at, sizeof value);
  return value;
}

INLINE vi32 load_integers(const int32_t *p) {
  vi32 v;
  memcpy(&v, p, sizeof v);
  return v;
}

/* Divides this thread's workspace, which `attention.py` has sized. */
static void prepare_strip(struct strip *s, const struct call *call) {
  const struct attention_parameters *p = s->p = call->parameters;
  isize keys = p->keys + SPARE_KEYS;
  s->turned = call->tensors[WORKSPACE] + call->thread * p->thread_size;
  s->weights = s->turned + STRIP * p->size;
  s->slopes = s->weights + STRIP * keys;
  s->biases = s->slopes + (call->tensors[UPSTREAM] ? STRIP * keys : 0);
  uintptr_t end = (uintptr_t)(s->biases + (p->bias_per_query ? STRIP * keys : 0));
  s->key = (isize *)((end + sizeof(isize) - 1) / sizeof(isize) * sizeof(isize));
  s->key_at = s->key + keys;
}

static void choose_head(struct strip *s, const struct call *call, isize index) {
  const struct attention_parameters *p = s->p;
  const f32 *bias = call->tensors[SCORE_BIAS], *ends = call->tensors[ENDS];
  s->sample = index / p->key_heads, s->head = index % p->key_heads;
  s->bias = bias && !p->bias_per_query ? bias + s->sample * p->bias.batch : NULL;
  s->ends = ends ? ends + s->sample * p->keys : NULL;
  s->positions = call->tensors[POSITIONS] ? call->tensors[POSITIONS] + s->sample * p->keys : NULL;
  /* Padding is often masked by the lowest float, which counts only if all that a query sees is padding. */
  s->negligible = -INFINITY;
  for (isize j = 0; s->bias && !p->causal && j < p->keys; j++) {
    if (s->bias[j] > -1e30f) s->negligible = -1e37f;
  }
}

/* Lists the queries from `first` on, and the keys that are not hidden from all of them. */
static void choose_strip(struct strip *s, const struct call *call, isize first) {
  const struct attention_parameters *p = s->p;
  s->first = first, s->count = lesser(STRIP, p->queries * p->group - first);
  s->columns = divide_up(s->count, LANES) * LANES;
  int64_t lowest = INT32_MAX;
  for (isize i = 0; p->causal && i < s->columns; i++) {
    s->time[i] = (int32_t)(p->past + (first + lesser(i, s->count - 1)) / p->group);
    s->position[i] = s->positions ? integer_at(s->positions, s->time[i]) : 0;
    if (s->position[i] < lowest) lowest = s->position[i];
  }
  isize seen = 0;
  for (isize j = 0, end = p->causal ? lesser(p->keys, s->time[s->count - 1] + 1) : p->keys; j < end; j++) {
    if (s->ends && integer_at(s->ends, j) <= s->time[0]) continue;
    if (s->positions && lowest - integer_at(s->positions, j) >= p->window) continue;
    if (s->bias && s->bias[j] <= s->negligible) continue;
    s->key[seen++] = j;
  }
  for (isize i = 0; i < SPARE_KEYS; i++) s->key[seen + i] = seen ? s->key[seen - 1] : 0;
  s->seen = seen;
  if (call->tensors[SAVED_WEIGHTS]) {
    isize strips = divide_up(p->queries * p->group, STRIP), head = s->sample * p->key_heads + s->head;
    s->weights = call->tensors[SAVED_WEIGHTS] + (head * strips + first / STRIP) * p->keys * STRIP;
  }
}

NOINLINE const isize *query_offsets(struct strip *s, const struct head_strides *of) {
  isize group = s->p->group, member = s->first % group, head = of->head, time = of->time;
  isize at = s->sample * of->batch + s->head * group * head + s->first / group * time;
  for (isize i = 0, count = s->count; i < count; i++) {
    s->query_at[i] = at + member * head;
    if (++member == group) member = 0, at += time;
  }
  for (isize i = s->count; i < s->columns; i++) s->query_at[i] = s->query_at[i - 1];
  return s->query_at;
}

NOINLINE const isize *key_offsets(struct strip *s, const struct head_strides *of) {
  isize at = s->sample * of->batch + s->head * of->head, time = of->time;
  for (isize j = 0, end = s->seen + SPARE_KEYS; j < end; j++) s->key_at[j] = at + s->key[j] * time;
  return s->key_at;
}

/* Transposes the first `length` floats of each query's row of `x`. */
NOINLINE void turn_queries(struct strip *s, float *to, const f32 *x, const struct head_strides *of,
                           isize length) {
  const isize *rows = query_offsets(s, of);
  for (isize i = 0; i < s->columns; i += 4) {
    const isize four[4] = {rows[i], rows[i + 1], rows[i + 2], rows[i + 3]};
    isize j = 0;
    for (; j + 4 <= length; j += 4) transpose_quads(to + j * STRIP + i, STRIP, x + j, four);
    for (; j < length; j++) {
      for (isize k = 0; k < 4; k++) to[j * STRIP + i + k] = x[four[k] + j];
    }
  }
}

#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)

INLINE void score_panel(const struct strip *s, float *out, const f32 *x, isize column, const int vectors) {
  const int rows = REGISTERS == 32 || vectors == 1 ? 8 : 12 / vectors;
  const isize size = s->p->size, seen = s->seen;
  for (isize at = 0; at < seen; at += rows) {
    const f32 *key[SPARE_KEYS], *turned = s->turned + column;
    vf32 sums[SPARE_KEYS][3], queries[3];
    UNROLL for (int i = 0; i < rows; i++) {
      key[i] = x + s->key_at[at + i];
      /* Hides the common base, or the compiler adds it again for every broadcast. */
      __asm__("" : "+r"(key[i]));
    }
    EACH_SUM sums[i][j] = splat(0);
    isize k = 0;
    do {
      UNROLL for (int j = 0; j < vectors; j++) queries[j] = load(turned + j * LANES);
      ADD_PRODUCTS(sums, rows, vectors, key[i][k], queries);
    } while (turned += STRIP, ++k < size);
    EACH_SUM if (at + i < seen) store(out + (at + i) * STRIP + column + j * LANES, sums[i][j]);
  }
}

/* out[key, query] = the dot product of that key's row of `x` with the query's column of `turned`. */
NOINLINE void score_keys(struct strip *s, float *out, const f32 *x, const struct head_strides *of) {
  key_offsets(s, of);
  for (isize column = 0; column < s->columns; column += 3 * LANES) {
    switch ((s->columns - column) / LANES) {
      case 1: score_panel(s, out, x, column, 1); break;
      case 2: score_panel(s, out, x, column, 2); break;
      default: score_panel(s, out, x, column, 3);
    }
  }
}

/* Each row of `out` becomes, or gains, a weighted sum of the rows of `x`, times a factor. */
struct mixture {
  float *out;
  const f32 *x, *weights;
  const isize *out_rows, *x_rows;
  isize rows, depth;
  float factor;
  bool adds;
};

/* Does `vectors` vectors of `n` features each. The weights of rows past the last are read in vain. */
INLINE void mix_panel(struct mixture m, isize feature, const int vectors, isize n, const bool by_key) {
  const int rows = MIXED_ROWS, row_step = by_key ? STRIP : 1, depth_step = by_key ? 1 : STRIP;
  for (isize row = 0; row < m.rows; row += rows) {
    const f32 *weights = m.weights + row * row_step;
    vf32 sums[MIXED_ROWS][2], x[2];
    EACH_SUM sums[i][j] = splat(0);
    for (isize k = 0; k < m.depth; k++, weights += depth_step) {
      UNROLL for (int j = 0; j < vectors; j++) x[j] = load_first(m.x + feature + m.x_rows[k] + j * LANES, n);
      ADD_PRODUCTS(sums, rows, vectors, weights[i * row_step], x);
    }
    UNROLL for (int i = 0; i < rows; i++) {
      if (row + i >= m.rows) continue;
      float *out = m.out + feature + m.out_rows[row + i];
      UNROLL for (int j = 0; j < vectors; j++) {
        vf32 before = m.adds ? load_first(out + j * LANES, n) : splat(0);
        store_first(out + j * LANES, before + sums[i][j] * m.factor, n);
      }
    }
  }
}

INLINE void mix_rows(struct mixture m, isize size, const bool by_key) {
  isize feature = 0;
  for (; feature + 2 * LANES <= size; feature += 2 * LANES) mix_panel(m, feature, 2, LANES, by_key);
  for (; feature < size; feature += LANES) mix_panel(m, feature, 1, size - feature, by_key);
}

/* Writes for each query the keys' rows of `x`, summed by `weights`. */
NOINLINE void mix_keys(struct strip *s, f32 *out, const f32 *x, const struct head_strides *of,
                       const float *weights, float factor) {
  const isize *out_rows = query_offsets(s, &s->p->out), *x_rows = key_offsets(s, of);
  for (isize at = 0; at == 0 || at < s->seen; at += MIXED_DEPTH) {
    isize depth = lesser(MIXED_DEPTH, s->seen - at);
    mix_rows((struct mixture){out, x, weights + at * STRIP, out_rows, x_rows + at, s->count, depth, factor,
                              at > 0},
             s->p->size, false);
  }
}

/* Adds to each key's row of `out` the queries' rows of `x`, summed by `weights`. */
NOINLINE void mix_queries(struct strip *s, float *out, const struct head_strides *of_out, const f32 *x,
                          const struct head_strides *of, const float *weights, float factor) {
  const isize *out_rows = key_offsets(s, of_out), *x_rows = query_offsets(s, of);
  for (isize at = 0; at < s->seen; at += STRIP) {
    isize rows = lesser(STRIP, s->seen - at);
    mix_rows(
        (struct mixture){out, x, weights + at * STRIP, out_rows + at, x_rows, rows, s->count, factor, true},
        s->p->size, true);
  }
}

INLINE vf32 bias_of(const struct strip *s, isize at, isize column) {
  if (s->p->bias_per_query) return load(s->biases + at * STRIP + column);
  return splat(s->bias ? s->bias[s->key[at]] : 0);
}

INLINE void read_biases(struct strip *s, const struct call *call) {
  if (s->p->bias_per_query) turn_queries(s, s->biases, call->tensors[SCORE_BIAS], &s->p->bias, s->seen);
}

static void mask_scores(const struct strip *s, isize column) {
  const struct attention_parameters *p = s->p;
  for (isize at = 0; at < s->seen; at++) {
    float *scores = s->weights + at * STRIP + column;
    vf32 bias = bias_of(s, at, column);
    vf32 score = (p->bias_replaces ? only(bias == 0, load(scores)) : load(scores)) + bias;
    if (p->causal) {
      const vi32 time = load_integers(s->time + column);
      isize j = s->key[at];
      vi32 sees = time >= (int32_t)j;
      if (s->ends) sees &= time < integer_at(s->ends, j);
      if (s->positions) {
        int64_t last = integer_at(s->positions, j) + p->window - 1;
        sees &= load_integers(s->position + column) <= (int32_t)(last < INT32_MAX ? last : INT32_MAX);
      }
      score = where(sees, score, splat(-INFINITY));
    }
    store(scores, score);
  }
}

static void weigh_keys(struct strip *s, const struct call *call) {
  const struct attention_parameters *p = s->p;
  const float scale = (float)p->scale;
  const isize end = s->seen * STRIP;
  turn_queries(s, s->turned, call->tensors[QUERIES], &p->q, p->size);
  for (float *row = s->turned; row < s->turned + p->size * STRIP; row += STRIP) {
    for (isize i = 0; i < s->columns; i += LANES) store(row + i, load(row + i) * scale);
  }
  score_keys(s, s->weights, call->tensors[KEYS], &p->k);
  read_biases(s, call);
  for (isize i = 0; i < s->columns; i += LANES) {
    if (p->causal || call->tensors[SCORE_BIAS]) mask_scores(s, i);
    float *column = s->weights + i;
    vf32 top = splat(-INFINITY), sum = {0};
    for (isize at = 0; at < end; at += STRIP) top = at_least(top, load(column + at));
    top = only(top != -INFINITY, top);
    for (isize at = 0; at < end; at += STRIP) {
      vf32 weight = vector_exp(load(column + at) - top);
      store(column + at, weight);
      sum += weight;
    }
    vf32 reciprocal = p->zeroes_blind ? only(sum != 0, 1 / sum) : 1 / sum;
    for (isize at = 0; at < end; at += STRIP) store(column + at, load(column + at) * reciprocal);
  }
}

/* With no key to sum over, this is what a row of weights of 0 / 0 would give. */
INLINE float unless_blind(const struct strip *s, float factor) {
  return s->seen || s->p->zeroes_blind ? factor : NAN;
}

static void attention_kernel(const struct call *call) {
  struct strip s;
  prepare_strip(&s, call);
  const struct attention_parameters *p = s.p;
  struct range own = share(call, p->batch * p->key_heads * p->parts, 1);
  for (isize task = own.first; task < own.end; task++) {
    choose_head(&s, call, task / p->parts);
    for (isize first = task % p->parts * STRIP; first < p->queries * p->group; first += p->parts * STRIP) {
      choose_strip(&s, call, first);
      weigh_keys(&s, call);
      mix_keys(&s, call->tensors[OUT], call->tensors[VALUES], &p->v, s.weights, unless_blind(&s, 1));
    }
  }
}

/* Turns the weights' gradient in `slopes` into the scores'. */
static void through_softmax(struct strip *s, const struct call *call) {
  const isize end = s->seen * STRIP;
  if (s->p->bias_replaces) read_biases(s, call);
  for (isize i = 0; i < s->columns; i += LANES) {
    const float *weights = s->weights + i;
    float *slopes = s->slopes + i;
    vf32 mean = {0}, odd = {0};
    isize at = 0;
    for (; at + STRIP < end; at += 2 * STRIP) {
      mean += load(weights + at) * load(slopes + at);
      odd += load(weights + at + STRIP) * load(slopes + at + STRIP);
    }
    mean += at < end ? odd + load(weights + at) * load(slopes + at) : odd;
    for (at = 0; at < end; at += STRIP) store(slopes + at, load(weights + at) * (load(slopes + at) - mean));
    for (isize j = 0; s->p->bias_replaces && j < s->seen; j++) {
      store(slopes + j * STRIP, only(bias_of(s, j, i) == 0, load(slopes + j * STRIP)));
    }
  }
}

static void zero_keys(const struct strip *s, float *x, const struct head_strides *of) {
  x += s->sample * of->batch + s->head * of->head;
  for (isize j = 0; j < s->p->keys; j++, x += of->time) {
    FOR_VECTORS(i, n, 0, s->p->size, store_first(x + i, splat(0), n));
  }
}

static void attention_gradient_kernel(const struct call *call) {
  struct strip s;
  prepare_strip(&s, call);
  const struct attention_parameters *p = s.p;
  const f32 *dy = call->tensors[UPSTREAM];
  isize key_size = p->batch * p->key_heads * p->keys * p->size;
  struct range own = share(call, p->batch * p->key_heads * p->parts, 1);
  for (isize task = own.first; task < own.end; task++) {
    choose_head(&s, call, task / p->parts);
    isize part = task % p->parts;
    float *dk = call->tensors[KEY_GRADIENT], *dv = call->tensors[VALUE_GRADIENT];
    if (part) dk = call->tensors[WORKSPACE] + p->partials + 2 * (part - 1) * key_size, dv = dk + key_size;
    const struct head_strides *of_dk = part ? &p->partial : &p->dk, *of_dv = part ? &p->partial : &p->dv;
    zero_keys(&s, dk, of_dk);
    zero_keys(&s, dv, of_dv);
    for (isize first = part * STRIP; first < p->queries * p->group; first += p->parts * STRIP) {
      choose_strip(&s, call, first);
      if (!call->tensors[SAVED_WEIGHTS]) weigh_keys(&s, call);
      turn_queries(&s, s.turned, dy, &p->dy, p->size);
      mix_queries(&s, dv, of_dv, dy, &p->dy, s.weights, 1);
      score_keys(&s, s.slopes, call->tensors[VALUES], &p->v);
      through_softmax(&s, call);
      mix_queries(&s, dk, of_dk, call->tensors[QUERIES], &p->q, s.slopes, (float)p->scale);
      mix_keys(&s, call->tensors[OUT], call->tensors[KEYS], &p->k, s.slopes, (float)p->scale);
    }
  }
}
