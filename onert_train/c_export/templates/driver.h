/* Runs an exported library's programs on an arena: what the executor and the trainer do in Python.
 *
 * The arena holds the state, then the rate, the step's number and the dropout keys, then the plan's tensors. */
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The commands and weights are little-endian."
#endif
#if __FINITE_MATH_ONLY__
#error "With -ffast-math, a NaN would reach the weights unnoticed."
#endif

/* As the public header's. */
enum result { DONE, BAD_ARENA, BAD_ARGUMENT, NOT_FINITE, DAMAGED_STATE, FOREIGN_STATE, NO_THREADS, FOREIGN_MODEL };

enum { IN_ARENA, IN_REPLICA, IN_CONSTANTS, IN_KEEP, IN_KEYS, IN_VARIABLES, IN_ARGUMENTS };

struct plan {
  const uint64_t *program;
  int64_t micro_batches, replica_offset, replica_bytes;
  int arguments;
  int64_t strides[ARGUMENTS]; /* The bytes of a micro-batch in each of the caller's arrays. */
};

struct state_header {
  char magic[8];
  uint32_t version;
  uint32_t checksum; /* CRC-32 of all that follows it. */
  char identity[16];
  uint64_t steps, updates;
};

#define REQUIRE_WITHIN(labels, count, low, high)                      \
  for (size_t at = 0; labels && at < (size_t)(count); at++) {         \
    if (!(labels[at] >= low && labels[at] <= high)) return (int)BAD_ARGUMENT; \
  }

static bool same_field(const void *state, size_t start, size_t end) {
  return memcmp((const char *)state + start, (const char *)INITIAL_STATE + start, end - start) == 0;
}

static bool has_our_format(const void *state) { return same_field(state, 0, offsetof(struct state_header, checksum)); }

static bool has_our_identity(const void *state) {
  return same_field(state, offsetof(struct state_header, identity), offsetof(struct state_header, steps));
}

static bool is_aligned(const void *arena) { return arena && (uintptr_t)arena % 64 == 0; }
static bool is_ready(const void *arena) { return is_aligned(arena) && has_our_format(arena) && has_our_identity(arena); }

static enum result initialise(void *arena, size_t bytes) {
  if (!is_aligned(arena) || bytes < ARENA_BYTES) return BAD_ARENA;
  memset(arena, 0, ARENA_BYTES);
  memcpy(arena, INITIAL_STATE, STORED_BYTES); /* The zeros at its end are not stored. */
  return DONE;
}

static int64_t address_of(const void *pointer) { return (int64_t)(uintptr_t)pointer; }

/* `state` holds the weights: it is the arena, or laid out like its start. */
static enum result execute(const struct plan *plan, void *arena, const void *state, const void *const *arguments) {
  if (!is_ready(arena)) return BAD_ARENA;
  struct ot_region regions[IN_ARGUMENTS + ARGUMENTS] = {
      [IN_ARENA] = {address_of(arena), 0, 0},
      [IN_REPLICA] = {address_of(arena) + plan->replica_offset, plan->replica_bytes, 0},
      [IN_CONSTANTS] = {address_of(CONSTANTS), 0, 0},
      [IN_KEEP] = {address_of(CONSTANTS) + KEEP_OFFSET, 0, sizeof(float)},
      [IN_KEYS] = {address_of(arena) + KEYS_OFFSET, 0, MICRO_BATCH_KEYS * sizeof(uint32_t)},
      [IN_VARIABLES] = {address_of(state), 0, 0},
  };
  for (int i = 0; i < plan->arguments; i++) {
    if (!arguments[i]) return BAD_ARGUMENT;
    regions[IN_ARGUMENTS + i] = (struct ot_region){address_of(arguments[i]), 0, plan->strides[i]};
  }
  struct ot_lookup lookup;
  switch (ot_run((const void *)plan->program, regions, 0, plan->micro_batches, &lookup)) {
    case OT_OK: return DONE;
    case OT_NOT_FINITE: return NOT_FINITE;
    case OT_NO_THREADS: return NO_THREADS;
    default: return BAD_ARGUMENT;
  }
}

static enum result train(const struct plan *plan, char *arena, const void *const *arguments, float rate, float *loss) {
  if (!is_ready(arena)) return BAD_ARENA;
  if (!(rate >= 0 && isfinite(rate))) return BAD_ARGUMENT;
  struct state_header header;
  memcpy(&header, arena, sizeof header);
  float number = (float)(header.updates + 1);
  memcpy(arena + RATE_OFFSET, &rate, sizeof rate);
  memcpy(arena + STEP_OFFSET, &number, sizeof number);
  for (int i = 0; i < KEY_COUNT; i++) { /* As training/dropout.py. */
    uint32_t key = FIRST_KEY + (uint32_t)header.steps * 0x9E3779B1u + (uint32_t)i * 0x85EBCA77u;
    memcpy(arena + KEYS_OFFSET + i * sizeof key, &key, sizeof key);
  }
  enum result result = execute(plan, arena, arena, arguments);
  if (result != DONE) return result;
  header.steps++, header.updates++;
  memcpy(arena, &header, sizeof header);
  float total = 0;
  for (size_t i = 0; i < sizeof loss_offsets / sizeof *loss_offsets; i++) {
    float part;
    memcpy(&part, arena + loss_offsets[i], sizeof part);
    total += part;
  }
  if (loss) *loss = total;
  return DONE;
}

static uint32_t crc_after(uint32_t crc, const unsigned char *bytes, size_t count) {
  crc = ~crc;
  for (size_t at = 0; at < count; at++) {
    crc ^= bytes[at];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320u & -(crc & 1));
  }
  return ~crc;
}

static uint32_t checksum_of(const unsigned char *state) {
  const size_t start = offsetof(struct state_header, identity);
  return crc_after(0, state + start, STATE_BYTES - start);
}

static uint64_t steps_of(const void *arena) {
  struct state_header header = {0};
  if (is_ready(arena)) memcpy(&header, arena, sizeof header);
  return header.steps;
}

/* Gradients are checked at each step, but an update can still overflow. */
static bool has_finite_weights(const unsigned char *state) {
  for (size_t at = sizeof(struct state_header); at < WEIGHTS_END; at += sizeof(float)) {
    float weight;
    memcpy(&weight, state + at, sizeof weight);
    if (!isfinite(weight)) return false;
  }
  return true;
}

static enum result seal(unsigned char *arena, const void **state) {
  if (!is_ready(arena)) return BAD_ARENA;
  if (!state) return BAD_ARGUMENT;
  if (!has_finite_weights(arena)) return NOT_FINITE;
  uint32_t checksum = checksum_of(arena);
  memcpy(arena + offsetof(struct state_header, checksum), &checksum, sizeof checksum);
  *state = arena;
  return DONE;
}

static enum result restore(void *arena, const unsigned char *state, size_t bytes) {
  if (!is_ready(arena)) return BAD_ARENA;
  if (!state) return BAD_ARGUMENT;
  if (bytes < sizeof(struct state_header) || !has_our_format(state)) return DAMAGED_STATE;
  if (!has_our_identity(state)) return FOREIGN_STATE;
  uint32_t checksum;
  memcpy(&checksum, state + offsetof(struct state_header, checksum), sizeof checksum);
  if (bytes < STATE_BYTES || checksum != checksum_of(state)) return DAMAGED_STATE;
  if (!has_finite_weights(state)) return NOT_FINITE;
  memmove(arena, state, STATE_BYTES);
  return DONE;
}
