/* Attention and its gradient, on one strip of queries at a time against the keys that any of them sees.
 *
 * Only a strip's scores exist, so memory is linear in the length, and the gradient makes them again from the
 * queries and keys. Queries lie along the vectors, which makes the mask and the softmax plain loops over the
 * keys. The query heads that share a key head fill a strip together. */
#pragma once
#include "gemm.h"
#include "transpose.h"

enum { STRIP = 48 }; /* Queries. A multiple of the usual tile's width on every instruction set. */

/* The tensors of both kernels. The forward one writes its result at OUT, and lacks the gradients. */
enum {
  WORKSPACE = 1,
  KEY_GRADIENT,
  VALUE_GRADIENT,
  UPSTREAM,
  QUERIES,
  KEYS,
  VALUES,
  KEY_BIAS,
  ENDS,
  POSITIONS
};

struct head_strides {
  int64_t batch, head, time;
};

struct attention_parameters {
  int64_t batch, key_heads, group, queries, keys, size;
  struct head_strides q, k; /* The result and the values are laid out likewise. */
  int64_t causal, past, window, bias_stride;
  int64_t parts;       /* A key head's strips are dealt into so many tasks. */
  int64_t thread_size; /* Of each thread's workspace, in floats. */
  int64_t
      partials; /* Where, in the workspace, parts after the first sum their gradients of keys and values. */
  double scale;
};

struct strip {
  const struct attention_parameters *p;
  isize count, columns; /* Of queries, and rounded up to vectors. */
  isize seen, pitch;    /* Keys; and the head size, rounded up to vectors. */
  isize query_at[STRIP];
  int32_t time[STRIP], position[STRIP]; /* Among the keys. */
  float reciprocal[STRIP];              /* Of the sum of each query's exponentials. */
  float *q, *dy, *rows;                 /* [STRIP, pitch] */
  float *turned;                        /* [size, STRIP] */
  float *weights, *slopes;              /* [seen, STRIP] */
  isize *key, *key_at, *key_rows; /* For each seen key: its number, and its offsets in k and in `weights`. */
  isize *counting, *features, *turned_rows, pitch_rows[STRIP];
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

/* Tiles read past a block's last row, and must find it repeated. */
INLINE void repeat_last(isize *table, isize count) {
  for (isize i = 0; count && i < MAX_TILE_ROWS; i++) table[count + i] = table[count - 1];
}

static isize *list_steps(isize *table, isize count, isize step) {
  for (isize i = 0; i < count; i++) table[i] = i * step;
  repeat_last(table, count);
  return table + count + MAX_TILE_ROWS;
}

/* Divides this thread's workspace, which `attention.py` has sized. */
static void prepare_strip(struct strip *s, const struct call *call) {
  const struct attention_parameters *p = s->p = call->parameters;
  s->pitch = divide_up(p->size, LANES) * LANES;
  s->q = call->tensors[WORKSPACE] + call->thread * p->thread_size;
  s->dy = s->q + STRIP * s->pitch;
  s->rows = s->dy + STRIP * s->pitch;
  s->turned = s->rows + STRIP * s->pitch;
  s->weights = s->turned + STRIP * s->pitch;
  s->slopes = s->weights + STRIP * p->keys;
  uintptr_t end = (uintptr_t)(s->slopes + (call->tensors[UPSTREAM] ? STRIP * p->keys : 0));
  s->key = (isize *)((end + sizeof(isize) - 1) / sizeof(isize) * sizeof(isize));
  s->key_at = s->key + p->keys;
  s->key_rows = s->key_at + p->keys + MAX_TILE_ROWS;
  s->counting = s->key_rows + p->keys + MAX_TILE_ROWS;
  s->features = list_steps(s->counting, STRIP, 1);
  s->turned_rows = list_steps(s->features, p->size, 1);
  list_steps(s->turned_rows, p->size, STRIP);
  for (isize i = 0; i < STRIP; i++) s->pitch_rows[i] = i * s->pitch;
}

/* A key head of one sample. Absent masks are NULL. */
struct head {
  isize q, k; /* Offsets. */
  const f32 *bias, *ends, *positions;
};

static struct head head_at(const struct call *call, isize index) {
  const struct attention_parameters *p = call->parameters;
  isize sample = index / p->key_heads, head = index % p->key_heads;
  const f32 *bias = call->tensors[KEY_BIAS], *ends = call->tensors[ENDS],
            *positions = call->tensors[POSITIONS];
  return (struct head){sample * p->q.batch + head * p->group * p->q.head,
                       sample * p->k.batch + head * p->k.head, bias ? bias + sample * p->bias_stride : NULL,
                       ends ? ends + sample * p->keys : NULL,
                       positions ? positions + sample * p->keys : NULL};
}

/* Lists the queries from `first` on, and the keys that are not hidden from all of them. */
static void choose_strip(struct strip *s, const struct head *h, isize first) {
  const struct attention_parameters *p = s->p;
  s->count = lesser(STRIP, p->queries * p->group - first);
  s->columns = divide_up(s->count, LANES) * LANES;
  int64_t lowest = INT32_MAX;
  for (isize i = 0; i < s->columns; i++) {
    isize query = first + lesser(i, s->count - 1), time = query / p->group;
    s->query_at[i] = h->q + time * p->q.time + query % p->group * p->q.head;
    s->time[i] = (int32_t)(p->past + time);
    s->position[i] = h->positions ? integer_at(h->positions, s->time[i]) : 0;
    if (s->position[i] < lowest) lowest = s->position[i];
  }
  s->seen = 0;
  for (isize j = 0, end = p->causal ? lesser(p->keys, s->time[s->count - 1] + 1) : p->keys; j < end; j++) {
    if (h->ends && integer_at(h->ends, j) <= s->time[0]) continue;
    if (h->positions && lowest - integer_at(h->positions, j) >= p->window) continue;
    if (h->bias && h->bias[j] == -INFINITY) continue;
    s->key[s->seen] = j;
    s->key_at[s->seen++] = h->k + j * p->k.time;
  }
  repeat_last(s->key_at, s->seen);
  list_steps(s->key_rows, s->seen, STRIP);
}

static void multiply_panels(struct block block, isize columns) {
  struct lookahead none = {0};
  block.next = &none;
  isize width = columns % MAX_WIDTH ? MAX_WIDTH - LANES : MAX_WIDTH;
  for (; block.origin < columns; block.origin += width, block.b += width) {
    isize own = lesser(width, columns - block.origin);
    if (own % LANES) {
      multiply_through_spill(&block, own, 0);
    } else {
      multiply_block(&block, own);
    }
  }
}

/* Copies the strip's rows of a tensor, each times its factor, to `rows`, and their transpose to `turned`. */
static void read_strip(struct strip *s, float *rows, const f32 *from, float scale, const float *factors) {
  for (isize i = 0; i < s->columns; i++) {
    const f32 *row = from + s->query_at[i];
    float factor = factors ? factors[i] : scale;
    FOR_VECTORS(j, n, 0, s->p->size, store(rows + i * s->pitch + j, load_first(row + j, n) * factor));
  }
  transpose_block(s->turned, STRIP, rows, s->pitch, s->p->size, s->columns);
}

/* out[key, query] = the dot product of that key's row of `x` with the query's column of `turned`. */
static void score_keys(const struct strip *s, float *out, const f32 *x) {
  multiply_panels((struct block){.a = x,
                                 .a_rows = s->key_at,
                                 .a_depth = s->features,
                                 .b = s->turned,
                                 .b_depth = s->turned_rows,
                                 .out_rows = s->key_rows,
                                 .rows = s->seen,
                                 .depth = s->p->size,
                                 .post_ops = {.out = out}},
                  s->columns);
}

/* Writes for each query the keys' rows of `x`, summed by `weights`, times its factor. */
static void mix_keys(struct strip *s, f32 *out, const f32 *x, const float *weights, float scale,
                     const float *factors) {
  multiply_panels((struct block){.a = x,
                                 .a_rows = s->features,
                                 .a_depth = s->key_at,
                                 .b = weights,
                                 .b_depth = s->key_rows,
                                 .out_rows = s->turned_rows,
                                 .rows = s->p->size,
                                 .depth = s->seen,
                                 .post_ops = {.out = s->turned}},
                  s->columns);
  transpose_block(s->rows, s->pitch, s->turned, STRIP, s->count, s->p->size);
  for (isize i = 0; i < s->count; i++) {
    float *row = out + s->query_at[i], factor = factors ? factors[i] : scale;
    FOR_VECTORS(j, n, 0, s->p->size,
                store_first(row + j, load_first(s->rows + i * s->pitch + j, n) * factor, n));
  }
}

/* Adds to each key's row of `out` the queries' `rows`, summed by `weights`. */
static void mix_queries(const struct strip *s, float *out, const float *rows, const float *weights) {
  multiply_panels((struct block){.a = weights,
                                 .a_rows = s->key_rows,
                                 .a_depth = s->counting,
                                 .b = rows,
                                 .b_depth = s->pitch_rows,
                                 .out_rows = s->key_at,
                                 .rows = s->seen,
                                 .depth = s->count,
                                 .post_ops = {.out = out, .addend = out}},
                  s->p->size);
}

/* Leaves the softmax's numerators in `weights`. A query that sees no key gets zeros, and a reciprocal of
 * zero. */
static void weigh_keys(struct strip *s, const struct call *call, const struct head *h) {
  const struct attention_parameters *p = s->p;
  read_strip(s, s->q, call->tensors[QUERIES], (float)p->scale, NULL);
  score_keys(s, s->weights, call->tensors[KEYS]);
  const vf32 hidden = splat(-INFINITY);
  for (isize i = 0; i < s->columns; i += LANES) {
    const vi32 time = load_integers(s->time + i), position = load_integers(s->position + i);
    float *column = s->weights + i;
    vf32 top = hidden, sum = {0};
    for (isize at = 0; at < s->seen; at++) {
      isize j = s->key[at];
      vi32 sees = time >= (p->causal ? (int32_t)j : INT32_MIN);
      if (h->ends) sees &= time < integer_at(h->ends, j);
      if (h->positions) {
        int64_t last = integer_at(h->positions, j) + p->window - 1;
        sees &= position <= (int32_t)(last < INT32_MAX ? last : INT32_MAX);
      }
      vf32 score = where(sees, load(column + at * STRIP) + (h->bias ? h->bias[j] : 0), hidden);
      store(column + at * STRIP, score);
      top = at_least(top, score);
    }
    top = only(top != hidden, top);
    for (isize at = 0; at < s->seen; at++) {
      vf32 score = load(column + at * STRIP);
      /* Masked beforehand too, since exp is slow where it underflows. */
      vf32 weight = only(score != hidden, vector_exp(only(score != hidden, score - top)));
      store(column + at * STRIP, weight);
      sum += weight;
    }
    store(s->reciprocal + i, only(sum != 0, 1 / sum));
  }
}

static void attention_kernel(const struct call *call) {
  struct strip s;
  prepare_strip(&s, call);
  const struct attention_parameters *p = s.p;
  struct range own = share(call, p->batch * p->key_heads * p->parts, 1);
  for (isize task = own.first; task < own.end; task++) {
    struct head h = head_at(call, task / p->parts);
    for (isize first = task % p->parts * STRIP; first < p->queries * p->group; first += p->parts * STRIP) {
      choose_strip(&s, &h, first);
      weigh_keys(&s, call, &h);
      mix_keys(&s, call->tensors[OUT], call->tensors[VALUES], s.weights, 0, s.reciprocal);
    }
  }
}

/* Turns the weights' gradient in `slopes` into the scores'. Both dy and it carry the softmax's denominator.
 */
static void through_softmax(const struct strip *s) {
  for (isize i = 0; i < s->columns; i += LANES) {
    const isize end = s->seen * STRIP;
    vf32 mean = {0};
    for (isize at = i; at < end; at += STRIP) mean += load(s->weights + at) * load(s->slopes + at);
    mean *= load(s->reciprocal + i);
    for (isize at = i; at < end; at += STRIP) {
      store(s->slopes + at, load(s->weights + at) * (load(s->slopes + at) - mean));
    }
  }
}

static void attention_gradient_kernel(const struct call *call) {
  struct strip s;
  prepare_strip(&s, call);
  const struct attention_parameters *p = s.p;
  isize key_size = p->batch * p->key_heads * p->keys * p->size;
  struct range own = share(call, p->batch * p->key_heads * p->parts, 1);
  for (isize task = own.first; task < own.end; task++) {
    struct head h = head_at(call, task / p->parts);
    isize part = task % p->parts;
    float *dk = call->tensors[KEY_GRADIENT], *dv = call->tensors[VALUE_GRADIENT];
    if (part) dk = call->tensors[WORKSPACE] + p->partials + 2 * (part - 1) * key_size, dv = dk + key_size;
    for (isize j = 0; j < p->keys; j++) {
      memset(dk + h.k + j * p->k.time, 0, (size_t)p->size * sizeof(float));
      memset(dv + h.k + j * p->k.time, 0, (size_t)p->size * sizeof(float));
    }
    for (isize first = part * STRIP; first < p->queries * p->group; first += p->parts * STRIP) {
      choose_strip(&s, &h, first);
      weigh_keys(&s, call, &h);
      read_strip(&s, s.dy, call->tensors[UPSTREAM], 0, s.reciprocal);
      mix_queries(&s, dv, s.dy, s.weights);
      score_keys(&s, s.slopes, call->tensors[VALUES]);
      through_softmax(&s);
      mix_queries(&s, dk, s.q, s.slopes);
      mix_keys(&s, call->tensors[OUT], call->tensors[KEYS], s.slopes, (float)p->scale, NULL);
    }
  }
}
