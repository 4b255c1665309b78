/* Copies in which the output and the input are contiguous along different axes. */
#pragma once
#include "loop.h"

enum { TRANSPOSE_BLOCK = 64 };

/* out[row * out_stride + column] = in[column * in_stride + row], for each index of the loop. */
struct transpose_parameters {
  int64_t rows, columns, out_stride, in_stride;
  int64_t loop[];
};

INLINE void transpose_block(float *out, isize out_stride, const f32 *in, isize in_stride, isize rows,
                            isize columns) {
  const isize in_rows[4] = {0, in_stride, 2 * in_stride, 3 * in_stride};
  isize whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (isize i = 0; i < whole_rows; i += 4) {
    for (isize j = 0; j < whole_columns; j += 4) {
      transpose_quads(out + i * out_stride + j, out_stride, in + j * in_stride + i, in_rows);
    }
  }
  for (isize i = whole_rows; i < rows; i++) {
    for (isize j = 0; j < whole_columns; j++) out[i * out_stride + j] = in[j * in_stride + i];
  }
  for (isize j = whole_columns; j < columns; j++) {
    for (isize i = 0; i < rows; i++) out[i * out_stride + j] = in[j * in_stride + i];
  }
}

static void transpose_kernel(const struct call *call) {
  const struct transpose_parameters *p = call->parameters;
  const struct loop *loop = (const void *)p->loop;
  isize strips = divide_up(p->rows, TRANSPOSE_BLOCK);
  struct range own = share(call, loop->count * strips, 1);
  for (isize strip = own.first; strip < own.end; strip++) {
    isize row = strip % strips * TRANSPOSE_BLOCK;
    float *out = call->tensors[OUT] + offset_at(loop, strip / strips, OUT) + row * p->out_stride;
    const f32 *in = call->tensors[A] + offset_at(loop, strip / strips, A) + row;
    for (isize column = 0; column < p->columns; column += TRANSPOSE_BLOCK) {
      transpose_block(out + column, p->out_stride, in + column * p->in_stride, p->in_stride,
                      lesser(TRANSPOSE_BLOCK, p->rows - row), lesser(TRANSPOSE_BLOCK, p->columns - column));
    }
  }
}
