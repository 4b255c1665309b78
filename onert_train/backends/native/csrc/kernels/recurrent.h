/* A recurrent layer over a whole sequence, and its gradient.
 *
 * Each step multiplies the state by a packed kernel, and does the gates' arithmetic on the sums while they
 * are in the cache. Samples never meet, so each thread takes its own through all steps, with no barrier. */
#pragma once
#include "loop.h"
#include "maths.h"

enum cell { TANH_CELL, RELU_CELL, LSTM_CELL, GRU_RESET_AFTER, GRU_RESET_BEFORE };

/* The tensors of the forward kernel. For inference it lacks GATES, PREVIOUS and KEPT. */
enum { SEQ_GATES, SEQ_PREVIOUS, SEQ_KEPT, SEQ_Y, SEQ_LAST_H, SEQ_LAST_C, SEQ_SCRATCH };
enum { SEQ_KERNEL = SEQ_SCRATCH + 1, SEQ_X, SEQ_H, SEQ_C, SEQ_IS_REAL, SEQ_BIAS = SEQ_C };
/* The gradient's have the same scratch, kernel and mask. It reads derivatives at SEQ_X, SEQ_H and SEQ_C, and
 * writes them at SEQ_LAST_H and SEQ_LAST_C. Here are the others. */
enum { SEQ_DX = SEQ_Y, SEQ_DSUMS = SEQ_LAST_C };

/* The accumulators, one row of the kernel and one broadcast must fit in the registers. */
enum { STEP_VECTORS = 3, STEP_WIDTH = STEP_VECTORS * LANES, STEP_ROWS = REGISTERS / 4 };
enum { STEP_DEPTH = 6144 / STEP_WIDTH }; /* A block of the kernel stays in the L1 cache. */

struct sequence_parameters {
  int64_t cell, rows, steps, size, gates, backwards;
  int64_t repeats;  /* Whether a step that is not real gives the last output again, and not zeros. */
  int64_t order[4]; /* Where an LSTM's input, forget, cell and output gates start. */
  int64_t x_row, x_step, h_row, c_row, real_row; /* Strides, which are zero where an input is broadcast. */
  int64_t second;                                /* Where GRU_RESET_BEFORE's second kernel starts. */
  int64_t pitch;                                 /* Of the scratch, which has a row for each sample. */
  double clip;
};

/* out[rows, columns] = a[rows, depth] times packed panels of b. Rows of out have room for whole vectors. */
struct step_product {
  float *out;
  const f32 *a, *b;
  isize out_row, a_row, rows, columns, depth;
  bool adds;
};

INLINE void step_tile(const struct step_product *m, isize row, const int rows, const int vectors) {
  vf32 sums[STEP_ROWS][STEP_VECTORS];
  float *out = m->out + row * m->out_row;
  const f32 *a[STEP_ROWS], *b = m->b;
  isize depth = m->depth;
  UNROLL for (int i = 0; i < rows; i++) {
    a[i] = m->a + (row + i) * m->a_row + depth;
    UNROLL for (int j = 0; j < vectors; j++) {
      sums[i][j] = m->adds ? load(out + i * m->out_row + j * LANES) : splat(0);
    }
  }
  for (isize k = -depth; k != 0; k++, b += vectors * LANES) {
    vf32 weights[STEP_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) weights[j] = load(b + j * LANES);
    ADD_PRODUCTS(sums, rows, vectors, a[i][k], weights);
  }
  UNROLL for (int i = 0; i < rows; i++) {
    UNROLL for (int j = 0; j < vectors; j++) store(out + i * m->out_row + j * LANES, sums[i][j]);
  }
}

INLINE void step_tiles(const struct step_product *m, const int vectors) {
  isize row = 0;
  for (; m->rows - row >= STEP_ROWS; row += STEP_ROWS) step_tile(m, row, STEP_ROWS, vectors);
  if (STEP_ROWS > 4 && m->rows - row >= 4) step_tile(m, row, 4, vectors), row += 4;
  if (m->rows - row >= 2) step_tile(m, row, 2, vectors), row += 2;
  if (m->rows > row) step_tile(m, row, 1, vectors);
}

/* Odd steps take the panels in reverse, and so start with those that the cache still holds. */
NOINLINE void multiply_step(struct step_product whole, isize step) {
  isize panels = divide_up(whole.columns, STEP_WIDTH), panel_size = whole.depth * STEP_WIDTH;
  isize block_depth = divide_up(whole.depth, divide_up(whole.depth, STEP_DEPTH)), way = step % 2 ? -1 : 1;
  struct step_product m = whole;
  for (isize panel = step % 2 ? panels - 1 : 0; 0 <= panel && panel < panels; panel += way) {
    isize vectors = lesser(STEP_VECTORS, divide_up(whole.columns - panel * STEP_WIDTH, LANES));
    m.out = whole.out + panel * STEP_WIDTH;
    for (isize k = 0; k < whole.depth; k += block_depth) {
      m.depth = lesser(block_depth, whole.depth - k);
      m.a = whole.a + k;
      m.b = whole.b + panel * panel_size + k * vectors * LANES;
      m.adds = whole.adds || k > 0;
      switch (vectors) {
        case 1: step_tiles(&m, 1); break;
        case 2: step_tiles(&m, 2); break;
        default: step_tiles(&m, STEP_VECTORS);
      }
    }
  }
}

/* One sample at one step. `h` and `c` are the running state, or its derivative. */
struct cell_row {
  const f32 *x, *bias; /* For the gradient, x is the derivative of the output. */
  float *h, *c, *sums, *gates, *previous, *kept, *y, *dsums;
  bool is_real;
};

/* One thread's samples. */
struct sequence {
  const struct sequence_parameters *p;
  f32 *const *tensors;
  struct range rows;
  isize size, padded, time;
};

/* A row of the scratch holds h, c and the sums, each padded to whole vectors. */
INLINE struct cell_row cell_row_at(const struct sequence *s, isize row) {
  const struct sequence_parameters *p = s->p;
  f32 *const *t = s->tensors;
  isize at = (row * p->steps + s->time) * s->size;
  float *h = t[SEQ_SCRATCH] + row * p->pitch, *c = h + s->padded, *sums = c + s->padded;
  return (struct cell_row){
      .x = t[SEQ_X] + row * p->x_row + s->time * p->x_step,
      .h = h,
      .c = c,
      .sums = sums,
      .gates = t[SEQ_GATES] ? t[SEQ_GATES] + at * p->gates : sums,
      .previous = t[SEQ_PREVIOUS] ? t[SEQ_PREVIOUS] + at : NULL,
      .kept = t[SEQ_KEPT] ? t[SEQ_KEPT] + at : NULL,
      .is_real = !t[SEQ_IS_REAL] || ((const uint8_t *)t[SEQ_IS_REAL])[row * p->real_row + s->time],
  };
}

static void copy_floats(f32 *to, const f32 *from, isize count) {
  if (to) memcpy(to, from, (size_t)count * sizeof(float));
}

static void zero_floats(float *to, isize count) {
  if (to) memset(to, 0, (size_t)count * sizeof(float));
}

static struct sequence begin_sequence(const struct call *call) {
  const struct sequence_parameters *p = call->parameters;
  struct sequence s = {p, call->tensors, share(call, p->rows, 1), p->size, divide_up(p->size, LANES) * LANES,
                       0};
  for (isize row = s.rows.first; row < s.rows.end; row++) {
    float *h = s.tensors[SEQ_SCRATCH] + row * p->pitch;
    zero_floats(h, p->pitch);
    copy_floats(h, s.tensors[SEQ_H] + row * p->h_row, s.size);
    if (p->cell == LSTM_CELL) copy_floats(h + s.padded, s.tensors[SEQ_C] + row * p->c_row, s.size);
  }
  return s;
}

static void end_sequence(const struct sequence *s) {
  for (isize row = s->rows.first; row < s->rows.end; row++) {
    const float *h = s->tensors[SEQ_SCRATCH] + row * s->p->pitch;
    copy_floats(s->tensors[SEQ_LAST_H] + row * s->size, h, s->size);
    if (s->p->cell == LSTM_CELL) copy_floats(s->tensors[SEQ_LAST_C] + row * s->size, h + s->padded, s->size);
  }
}

/* The last vector of a gate may be short. The state is padded, and so needs no such care. */
#define EACH_UNIT for (isize j = 0, size = s->size, n = size; j < size; j += LANES, n -= LANES)
#define GET(p) load_first((p) + j, n)
#define PUT(p, v) store_first((p) + j, v, n)

INLINE void lstm_forward(const struct sequence *s, const struct cell_row r) {
  isize i = s->p->order[0], f = s->p->order[1], g = s->p->order[2], o = s->p->order[3];
  float clip = (float)s->p->clip;
  EACH_UNIT {
    vf32 write = vector_sigmoid(GET(r.x + i) + GET(r.sums + i)),
         keep = vector_sigmoid(GET(r.x + f) + GET(r.sums + f));
    vf32 fresh = vector_tanh(GET(r.x + g) + GET(r.sums + g)),
         read = vector_sigmoid(GET(r.x + o) + GET(r.sums + o));
    PUT(r.gates + i, write), PUT(r.gates + f, keep), PUT(r.gates + g, fresh), PUT(r.gates + o, read);
    vf32 c = load(r.c + j);
    if (r.kept) PUT(r.kept, c);
    store(r.c + j, clamp(keep * c + write * fresh, -clip, clip));
  }
  /* A loop of its own, since one long chain of dependent instructions would leave the core idle. */
  EACH_UNIT {
    vf32 h = GET(r.gates + o) * vector_tanh(load(r.c + j));
    store(r.h + j, h), PUT(r.y, h);
  }
}

INLINE vf32 biased_sum(const struct cell_row *r, isize at, isize n) {
  return load_first(r->sums + at, n) + (r->bias ? load_first(r->bias + at, n) : splat(0));
}

/* The update and reset gates. If the reset comes before the product, its factor waits in `c`. */
INLINE void gru_open(const struct sequence *s, const struct cell_row r) {
  EACH_UNIT {
    vf32 update = vector_sigmoid(GET(r.x) + biased_sum(&r, j, n));
    vf32 reset = vector_sigmoid(GET(r.x + size) + biased_sum(&r, size + j, n));
    PUT(r.gates, update), PUT(r.gates + size, reset);
    store(r.c + j, reset * load(r.h + j));
  }
}

INLINE void gru_close(const struct sequence *s, const struct cell_row r, bool resets_after) {
  EACH_UNIT {
    vf32 sum = biased_sum(&r, 2 * size + j, n);
    vf32 fresh = vector_tanh(GET(r.x + 2 * size) + (resets_after ? GET(r.gates + size) * sum : sum));
    vf32 h = fresh + GET(r.gates) * (load(r.h + j) - fresh);
    if (r.kept) PUT(r.kept, resets_after ? sum : load(r.c + j));
    PUT(r.gates + 2 * size, fresh), store(r.h + j, h), PUT(r.y, h);
  }
}

INLINE void rnn_forward(const struct sequence *s, const struct cell_row r) {
  EACH_UNIT {
    vf32 sum = GET(r.x) + GET(r.sums),
         h = s->p->cell == RELU_CELL ? at_least(sum, splat(0)) : vector_tanh(sum);
    PUT(r.gates, h), store(r.h + j, h), PUT(r.y, h);
  }
}

static void recurrent_kernel(const struct call *call) {
  struct sequence s = begin_sequence(call);
  const struct sequence_parameters *p = s.p;
  if (s.rows.first == s.rows.end) return;
  bool is_split = p->cell == GRU_RESET_BEFORE;
  struct cell_row top = cell_row_at(&s, s.rows.first);
  struct step_product first = {.out = top.sums, .a = top.h, .b = s.tensors[SEQ_KERNEL], .depth = s.size};
  first.out_row = first.a_row = p->pitch, first.rows = s.rows.end - s.rows.first;
  first.columns = (p->gates - is_split) * s.size;
  struct step_product second = first;
  second.out += 2 * s.size * is_split, second.a = top.c, second.b += p->second, second.columns = s.size;
  for (isize step = 0; step < p->steps; step++) {
    s.time = p->backwards ? p->steps - 1 - step : step;
    multiply_step(first, step);
    for (int pass = 0; pass <= is_split; pass++) {
      if (pass) multiply_step(second, step);
      for (isize row = s.rows.first; row < s.rows.end; row++) {
        struct cell_row r = cell_row_at(&s, row);
        r.y = s.tensors[SEQ_Y] + (row * p->steps + s.time) * s.size;
        if (!pass) copy_floats(r.previous, r.h, s.size);
        if (!r.is_real) {
          p->repeats ? copy_floats(r.y, r.h, s.size) : zero_floats(r.y, s.size);
          zero_floats(r.kept, s.size), zero_floats(r.gates, p->gates * s.size);
        } else if (p->cell == LSTM_CELL) {
          lstm_forward(&s, r);
        } else if (p->cell >= GRU_RESET_AFTER) {
          r.bias = s.tensors[SEQ_BIAS];
          if (!pass) gru_open(&s, r);
          if (pass == is_split) gru_close(&s, r, !is_split);
        } else {
          rnn_forward(&s, r);
        }
      }
    }
  }
  end_sequence(&s);
}

/* These write the derivatives of the gates' sums at `y`, which may be where the gates are. In `h` they leave
 * the part of the earlier state's derivative that does not pass through the kernel. */
INLINE void lstm_backward(const struct sequence *s, const struct cell_row r) {
  isize i = s->p->order[0], f = s->p->order[1], g = s->p->order[2], o = s->p->order[3];
  float clip = (float)s->p->clip;
  EACH_UNIT {
    vf32 c = clamp(GET(r.gates + f) * GET(r.kept) + GET(r.gates + i) * GET(r.gates + g), -clip, clip);
    store(r.sums + j, vector_tanh(c));
    store(r.sums + s->padded + j, only(magnitude(c) != clip, splat(1)));
  }
  EACH_UNIT {
    vf32 write = GET(r.gates + i), keep = GET(r.gates + f), fresh = GET(r.gates + g), read = GET(r.gates + o);
    vf32 squashed = load(r.sums + j), dh = (load(r.h + j) + GET(r.x)) * read;
    vf32 dc = (load(r.c + j) + dh * (1 - squashed * squashed)) * load(r.sums + s->padded + j);
    PUT(r.y + i, dc * write * fresh * (1 - write)), PUT(r.y + g, dc * write * (1 - fresh * fresh));
    PUT(r.y + f, dc * keep * GET(r.kept) * (1 - keep)), PUT(r.y + o, dh * squashed * (1 - read));
    store(r.c + j, dc * keep), store(r.h + j, splat(0));
  }
}

INLINE void gru_backward(const struct sequence *s, const struct cell_row r) {
  EACH_UNIT {
    vf32 update = GET(r.gates), reset = GET(r.gates + size), fresh = GET(r.gates + 2 * size);
    vf32 dh = load(r.h + j) + GET(r.x), through = dh * (1 - update);
    vf32 dupdate = through * update * (GET(r.previous) - fresh), dfresh = through * (1 - fresh * fresh);
    PUT(r.y, dupdate), PUT(r.y + 2 * size, dfresh), store(r.h + j, dh * update);
    if (r.dsums) {
      vf32 dreset = dfresh * reset * GET(r.kept) * (1 - reset);
      PUT(r.y + size, dreset);
      PUT(r.dsums, dupdate), PUT(r.dsums + size, dreset), PUT(r.dsums + 2 * size, dfresh * reset);
    }
  }
}

/* Where the reset came before the product, `c` now has the derivative of that product's factor. */
INLINE void reset_backward(const struct sequence *s, const struct cell_row r) {
  EACH_UNIT {
    vf32 reset = GET(r.gates + size), dh = GET(r.c) * reset;
    PUT(r.y + size, dh * GET(r.previous) * (1 - reset)), store(r.h + j, load(r.h + j) + dh);
  }
}

INLINE void rnn_backward(const struct sequence *s, const struct cell_row r) {
  EACH_UNIT {
    vf32 h = GET(r.gates), dh = load(r.h + j) + GET(r.x);
    PUT(r.y, s->p->cell == RELU_CELL ? only(h > 0, dh) : dh * (1 - h * h)), store(r.h + j, splat(0));
  }
}

static void recurrent_gradient_kernel(const struct call *call) {
  struct sequence s = begin_sequence(call);
  const struct sequence_parameters *p = s.p;
  if (s.rows.first == s.rows.end) return;
  bool is_split = p->cell == GRU_RESET_BEFORE;
  isize width = p->gates * s.size;
  float *dsums = p->cell == GRU_RESET_AFTER ? s.tensors[SEQ_DSUMS] : NULL;
  struct cell_row top = cell_row_at(&s, s.rows.first);
  struct step_product first = {.out = top.h, .b = s.tensors[SEQ_KERNEL], .columns = s.size, .adds = true};
  first.out_row = p->pitch, first.a_row = p->steps * width, first.rows = s.rows.end - s.rows.first;
  first.depth = width - is_split * s.size;
  struct step_product second = first;
  second.out = top.c, second.b += p->second, second.depth = s.size, second.adds = false;
  for (isize step = 0; step < p->steps; step++) {
    s.time = p->backwards ? step : p->steps - 1 - step;
    first.a = (dsums ? dsums : s.tensors[SEQ_DX]) + (s.rows.first * p->steps + s.time) * width;
    for (int pass = 0; pass <= is_split; pass++) {
      if (pass) second.a = first.a + 2 * s.size, multiply_step(second, step);
      for (isize row = s.rows.first; row < s.rows.end; row++) {
        struct cell_row r = cell_row_at(&s, row);
        isize at = (row * p->steps + s.time) * width;
        r.y = s.tensors[SEQ_DX] + at, r.dsums = dsums ? dsums + at : NULL;
        if (!r.is_real) {
          zero_floats(r.y, width), zero_floats(r.dsums, width);
          for (isize j = 0; p->repeats && !pass && j < s.size; j++) r.h[j] += r.x[j];
        } else if (p->cell == LSTM_CELL) {
          lstm_backward(&s, r);
        } else if (p->cell >= GRU_RESET_AFTER) {
          pass ? reset_backward(&s, r) : gru_backward(&s, r);
        } else {
          rnn_backward(&s, r);
        }
      }
    }
    multiply_step(first, step);
  }
  end_sequence(&s);
}

#undef EACH_UNIT
#undef GET
#undef PUT
