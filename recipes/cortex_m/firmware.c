/* Trains a classifier, scores it, and writes the trained weights into the deployed model a page at a time.
 *
 * train.bin holds batches, and test.bin single samples: the inputs as floats, then the class numbers. */
#include <string.h>

#include "board.h"
#include "model_train.h"

enum { PAGE_BYTES = 256 };

/* The file that the application's interpreter runs. It lies in flash, as the library's frozen weights do. */
extern const unsigned char deployed[MODEL_MODEL_BYTES];
__asm__(".pushsection .rodata; .balign 16; deployed: .incbin \"model_model.tflite\"; .popsection");

static _Alignas(MODEL_ARENA_ALIGNMENT) unsigned char arena[MODEL_ARENA_BYTES];
static float inputs[MODEL_BATCH_SIZE * MODEL_INPUT_SIZE], scores[MODEL_OUTPUT_SIZE];
static int32_t labels[MODEL_BATCH_SIZE];
static unsigned char page[PAGE_BYTES];

_Static_assert(MODEL_PREDICTION_BATCH_SIZE == 1 && MODEL_TARGET_SIZE == 1, "one class for one sample at a time");

static void require(model_status status) {
  if (status != MODEL_OK) report("failed with the status", status), stop(false);
}

static void train(int file) {
  size_t steps = file_bytes(file) / (sizeof inputs + sizeof labels);
  while (read_file(file, inputs, sizeof inputs) && read_file(file, labels, sizeof labels)) {
    float rate = MODEL_LEARNING_RATE * (1 - (float)(size_t)model_steps(arena) / (float)steps);
    require(model_train_step(arena, inputs, labels, rate, NULL));
  }
}

static size_t count_right(int file) {
  size_t right = 0;
  while (read_file(file, inputs, MODEL_INPUT_SIZE * sizeof *inputs) && read_file(file, labels, sizeof *labels)) {
    require(model_predict(arena, inputs, scores));
    int32_t best = 0;
    for (int32_t i = 1; i < MODEL_OUTPUT_SIZE; i++) best = scores[i] > scores[best] ? i : best;
    right += best == labels[0];
  }
  return right;
}

/* A device would program each page into its flash. Returns how many differ from the deployed ones. */
static size_t write_model(int file) {
  size_t pages = 0;
  require(model_check_model(deployed, sizeof deployed));
  for (size_t at = 0; at < sizeof deployed; at += PAGE_BYTES) {
    size_t bytes = sizeof deployed - at < PAGE_BYTES ? sizeof deployed - at : PAGE_BYTES;
    int changed;
    require(model_patch_model(arena, memcpy(page, deployed + at, bytes), at, bytes, &changed));
    write_file(file, page, bytes);
    pages += (size_t)changed;
  }
  return pages;
}

int main(void) {
  require(model_init(arena, sizeof arena));
  train(open_file("train.bin", false));
  report("steps", (size_t)model_steps(arena));
  report("right", count_right(open_file("test.bin", false)));
  const void *state;
  require(model_save_state(arena, &state));
  write_file(open_file("state.bin", true), state, MODEL_STATE_BYTES);
  report("pages", write_model(open_file("device.tflite", true)));
  report("stack", stack_used());
  return 0;
}
