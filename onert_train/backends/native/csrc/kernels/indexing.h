/* Takes and places rows by index. An index that is out of range is reported, and never followed. */
#pragma once
#include "post_ops.h"
#include "scalar.h"

/* A table of [outer, size] rows, and [outer, count] rows that are taken from it or added to it. */
struct index_parameters {
  int64_t outer, size, count, row_bytes, index_element;
};

/* The row that an index names in a table of this size, or -1. */
INLINE isize checked_row(const struct call *call, int64_t index, int64_t size) {
  if (-size <= index && index < size) return index < 0 ? index + size : index;
#if defined(OT_THREADS) && OT_THREADS == 1 /* A Cortex-M0 has no atomic exchange. */
  bool is_first = !atomic_load(call->out_of_range);
  atomic_store(call->out_of_range, true);
#else
  bool is_first = !atomic_exchange(call->out_of_range, true);
#endif
  if (is_first) *call->lookup = (struct ot_lookup){index, size};
  return -1;
}

INLINE isize row_named(const struct call *call, isize at) {
  const struct index_parameters *p = call->parameters;
  return checked_row(call, read_number(call->tensors[B], at, p->index_element).whole, p->size);
}

static void gather_kernel(const struct call *call) {
  const struct index_parameters *p = call->parameters;
  struct range own = share(call, p->outer * p->count, 1);
  for (isize at = own.first; at < own.end; at++) {
    char *out = (char *)call->tensors[OUT] + at * p->row_bytes;
    const char *table = (const char *)call->tensors[A] + at / p->count * p->size * p->row_bytes;
    isize row = row_named(call, at % p->count);
    if (row < 0) {
      memset(out, 0, (size_t)p->row_bytes);
    } else {
      memcpy(out, table + row * p->row_bytes, (size_t)p->row_bytes);
    }
  }
}

/* Each thread owns rows of the table, and adds to them in the order of the indices. */
static void scatter_add_kernel(const struct call *call) {
  const struct index_parameters *p = call->parameters;
  isize length = p->row_bytes / (isize)sizeof(float);
  struct range own = share(call, p->outer * p->size, 1);
  if (!call->tensors[KEEP] || *call->tensors[KEEP] == 0) {
    memset(call->tensors[OUT] + own.first * length, 0, (size_t)((own.end - own.first) * p->row_bytes));
  }
  for (isize outer = own.first / p->size; outer * p->size < own.end; outer++) {
    for (isize at = 0; at < p->count; at++) {
      isize named = row_named(call, at), row = outer * p->size + named;
      if (named < 0 || row < own.first || row >= own.end) continue;
      float *out = call->tensors[OUT] + row * length;
      const f32 *in = call->tensors[A] + (outer * p->count + at) * length;
      FOR_VECTORS(i, n, 0, length, store_first(out + i, load_first(out + i, n) + load_first(in + i, n), n));
    }
  }
}
