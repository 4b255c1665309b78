/* Prints the stack that a step and a prediction need, in bytes, and the median step's time in microseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model_train.h"

enum { PAINTED = 200000, PAINT = 0xA5, MOST_STEPS = 201 };

static _Alignas(MODEL_ARENA_ALIGNMENT) unsigned char arena[MODEL_ARENA_BYTES];
static float input[MODEL_BATCH_SIZE * MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
static int32_t target[MODEL_BATCH_SIZE];

/* Both calls have the same frame, which the library's calls between them write over. */
__attribute__((noinline)) static int touched_stack(int paints) {
  volatile unsigned char stack[PAINTED];
  __asm__ volatile("" : : "r"(stack) : "memory");
  int untouched = 0;
  while (untouched < PAINTED && stack[untouched] == PAINT) untouched++;
  for (int i = 0; paints && i < PAINTED; i++) stack[i] = PAINT;
  return PAINTED - untouched;
}

static int by_value(const void *a, const void *b) { return (int)(*(const clock_t *)a - *(const clock_t *)b); }

int main(int count, char **words) {
  int steps = count > 1 ? atoi(words[1]) : 1, failed = model_init(arena, sizeof arena);
  for (size_t i = 0; i < sizeof input / sizeof *input; i++) input[i] = (float)(rand() % 1000) / 1000;
  static clock_t times[MOST_STEPS];
  for (int i = 0; i < steps && i < MOST_STEPS; i++) {
    clock_t started = clock();
    failed |= model_train_step(arena, input, target, 1e-6f, NULL);
    times[i] = clock() - started;
  }
  qsort(times, (size_t)steps, sizeof *times, by_value);
  touched_stack(1);
  failed |= model_train_step(arena, input, target, 1e-6f, NULL) | model_predict(arena, input, output);
  int stack = touched_stack(0);
  printf("%d %.0f\n", stack, (double)times[steps / 2] * 1e6 / CLOCKS_PER_SEC);
  return failed | (stack > MODEL_STACK_BYTES);
}
