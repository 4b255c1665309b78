/* Serves `ot_run` over standard input and output, so that the tests can use builds that Python cannot load.
 *
 * Request: first, end, program bytes, regions; the program; for each region its size, its ot_region and its bytes.
 * Reply: the status, the ot_lookup, and each region's bytes. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime.h"

/* How many threads call `ot_run` at once, each on its own copy of the regions. */
#ifndef CALLERS
#define CALLERS 1
#endif

enum { ALIGNMENT = 64, DEADLOCK_SECONDS = 120 };

struct request {
  int64_t first, end, program_bytes, regions;
};

struct caller {
  struct request request;
  const struct ot_program *program;
  struct ot_region *regions;
  int64_t status;
  struct ot_lookup lookup;
};

static void require(int holds, const char *otherwise) {
  if (holds) return;
  fprintf(stderr, "driver: %s\n", otherwise);
  exit(1);
}

static void receive(void *to, size_t size) { require(fread(to, 1, size, stdin) == size, "the request ends early"); }
static void reply(const void *from, size_t size) { require(fwrite(from, 1, size, stdout) == size, "cannot reply"); }

/* Of the exact size, so that AddressSanitizer sees the first byte beyond it. */
static char *allocate(size_t size) {
  void *memory;
  require(posix_memalign(&memory, ALIGNMENT, size) == 0, "out of memory");
  return memory;
}

static char *bytes_of(struct ot_region region) { return (char *)(uintptr_t)region.base; }

/* A region that was aligned only to its element stays so, for UBSan to see. */
static size_t skew_of(struct ot_region region) { return (size_t)region.base % 8; }

static void *call(void *argument) {
  struct caller *c = argument;
  c->status = ot_run(c->program, c->regions, c->request.first, c->request.end, &c->lookup);
  return NULL;
}

static void serve(struct request request) {
  size_t count = (size_t)request.regions, *sizes = (void *)allocate(count * sizeof *sizes);
  void *program = allocate((size_t)request.program_bytes);
  receive(program, (size_t)request.program_bytes);
  struct caller callers[CALLERS];
  for (int c = 0; c < CALLERS; c++) {
    callers[c] = (struct caller){request, program, (void *)allocate(count * sizeof(struct ot_region)), 0, {0, 0}};
  }
  for (size_t r = 0; r < count; r++) {
    struct ot_region region;
    receive(&sizes[r], sizeof sizes[r]);
    receive(&region, sizeof region);
    for (int c = 0; c < CALLERS; c++) {
      region.base = (int64_t)(uintptr_t)(allocate(skew_of(region) + sizes[r]) + skew_of(region));
      callers[c].regions[r] = region;
    }
    receive(bytes_of(callers[0].regions[r]), sizes[r]);
    for (int c = 1; c < CALLERS; c++) memcpy(bytes_of(callers[c].regions[r]), bytes_of(callers[0].regions[r]), sizes[r]);
  }

  alarm(DEADLOCK_SECONDS);
  pthread_t threads[CALLERS];
  for (int c = 1; c < CALLERS; c++) require(!pthread_create(&threads[c], NULL, call, &callers[c]), "no thread");
  call(&callers[0]);
  for (int c = 1; c < CALLERS; c++) pthread_join(threads[c], NULL);
  alarm(0);

  reply(&callers[0].status, sizeof callers[0].status);
  reply(&callers[0].lookup, sizeof callers[0].lookup);
  for (size_t r = 0; r < count; r++) {
    const char *result = bytes_of(callers[0].regions[r]);
    for (int c = 1; c < CALLERS; c++) {
      require(!memcmp(result, bytes_of(callers[c].regions[r]), sizes[r]), "concurrent callers got different bits");
    }
    reply(result, sizes[r]);
    for (int c = 0; c < CALLERS; c++) free(bytes_of(callers[c].regions[r]) - skew_of(callers[c].regions[r]));
  }
  for (int c = 0; c < CALLERS; c++) free(callers[c].regions);
  free(program);
  free(sizes);
}

int main(void) {
  const struct ot_isa_info *isa = ot_isa(0);
  printf("%s %d %d %d %s\n", isa->name, isa->lanes, isa->tile_vectors, isa->has_bfloats(), ot_kernel_names());
  struct request request;
  while (fflush(stdout) == 0 && fread(&request, sizeof request, 1, stdin) == 1) serve(request);
  return 0;
}
