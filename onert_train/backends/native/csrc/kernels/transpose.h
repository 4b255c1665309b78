/* Copies in which the output and the input are contiguous along different axes. */
#pragma once
#include "loop.h"

enum { TRANSPOSE_BLOCK = 64 };

/* out[row * out_stride + column] = in[column * in_stride + row], for each index of the loop. */
struct transpose_parameters {
  int64_t rows, columns, out_stride, in_stride;
  int64_t loop[];
};

/* A ragged edge takes squares that overlap those before them. */
INLINE void transpose_block(float *out, isize out_stride, const f32 *in, isize in_stride, isize rows,
                            isize columns) {
  isize in_rows[4], done = 0;
  UNROLL for (int j = 0; j < 4; j++) in_rows[j] = lesser(j, columns - 1) * in_stride;
  if (rows >= 4 && columns >= 4) {
    for (; done < rows; done += 4) {
      isize i = lesser(done, rows - 4), j = 0;
      for (; j < columns - 4; j += 4)
        transpose_quads(out + i * out_stride + j, out_stride, in + j * in_stride + i, in_rows);
      j = columns - 4;
      transpose_quads(out + i * out_stride + j, out_stride, in + j * in_stride + i, in_rows);
    }
  } else if (out_stride == columns) {
    /* As with an image's colours: each row runs over into the next, which is written after it. */
    for (; done + 4 < rows; done += 4) transpose_quads(out + done * columns, columns, in + done, in_rows);
  }
  if (rows - done > columns) {
    for (isize j = 0; j < columns; j++) {
      for (isize i = done; i < rows; i++) out[i * out_stride + j] = in[j * in_stride + i];
    }
  } else {
    for (isize i = done; i < rows; i++) {
      for (isize j = 0; j < columns; j++) out[i * out_stride + j] = in[j * in_stride + i];
    }
  }
}

static void transpose_kernel(const struct call *call) {
  const struct transpose_parameters *p = call->parameters;
  const struct loop *loop = (const void *)p->loop;
  isize height = TRANSPOSE_BLOCK * (TRANSPOSE_BLOCK / lesser(p->columns, TRANSPOSE_BLOCK));
  isize strips = divide_up(p->rows, height);
  struct range own = share(call, loop->count * strips, 1);
  for (isize strip = own.first; strip < own.end; strip++) {
    isize row = strip % strips * height;
    float *out = call->tensors[OUT] + offset_at(loop, strip / strips, OUT) + row * p->out_stride;
    const f32 *in = call->tensors[A] + offset_at(loop, strip / strips, A) + row;
    for (isize column = 0; column < p->columns; column += TRANSPOSE_BLOCK) {
      transpose_block(out + column, p->out_stride, in + column * p->in_stride, p->in_stride,
                      lesser(height, p->rows - row), lesser(TRANSPOSE_BLOCK, p->columns - column));
    }
  }
}
