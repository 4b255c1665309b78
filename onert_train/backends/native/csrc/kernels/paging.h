/* Takes pages of a mapped file out of resident memory. They come back when they are next read. */
#pragma once
#include "vector.h"

int madvise(void *address, size_t length, int advice); /* Strict C11 hides it in <sys/mman.h>. */

static void evict_kernel(const struct call *call) {
  const struct {
    int64_t address, length, advice;
  } *p = call->parameters;
  madvise((void *)(uintptr_t)p->address, (size_t)p->length, (int)p->advice);
}
