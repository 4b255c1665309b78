/* Moves a quantized model's scales with its weights, by the rules of ir/quantization.py and training/calibration.py.
 * The scales are part of the state, and the programs read them there. */

enum { MOST_SHRINKING = 16, UPDATES_BETWEEN = 16 };
#define SMALLEST_SCALE 1e-20f

/* real = (stored - zero) * scale */
struct grid {
  float scale, zero;
};

struct scheme {
  uint32_t scale, zero; /* Offsets in the state, of a float for each channel. */
  float first, last;    /* The integers. */
  bool keeps_zero;
};

/* Element i has the scale of channel i / inner % channels. */
struct scaled_weight {
  struct scheme scheme;
  uint32_t values, count, channels, inner;
  uint32_t own_scale, own_zero; /* The file's, among the constants. */
};

struct moving_range {
  struct scheme scheme;
  struct grid own;
  bool is_activation, is_round; /* Signs that an edge does a clip's work. */
};

static inline float least(float a, float b) { return a < b ? a : b; }
static inline float most(float a, float b) { return a > b ? a : b; }

static inline float float_at(const void *base, uint32_t offset, size_t index) {
  return ((const f32 *)((const char *)base + offset))[index];
}

static inline struct grid grid_in(const void *state, const struct scheme *scheme, size_t channel) {
  return (struct grid){float_at(state, scheme->scale, channel), float_at(state, scheme->zero, channel)};
}

static inline void set_grid(char *state, const struct scheme *scheme, size_t channel, struct grid grid) {
  ((f32 *)(state + scheme->scale))[channel] = grid.scale;
  ((f32 *)(state + scheme->zero))[channel] = grid.zero;
}

static inline float level_of(float real, struct grid grid, const struct scheme *scheme) {
  return least(most(rintf(real / grid.scale) + grid.zero, scheme->first), scheme->last);
}

static inline struct grid spanning(const struct scheme *scheme, float zero, float low, float high) {
  low = least(low, 0), high = most(high, 0);
  if (scheme->keeps_zero) {
    float above = scheme->last - zero, below = least(zero - scheme->first, above);
    float scale = most(-low / most(below != 0 ? below : above, 1), high / most(above, 1));
    return (struct grid){most(scale, SMALLEST_SCALE), zero};
  }
  float scale = most((high - low) / (scheme->last - scheme->first), SMALLEST_SCALE);
  return (struct grid){scale, rintf(scheme->first - low / scale)};
}

#define FOR_CHANNEL(i, w, channel)                                                       \
  for (size_t run = channel * w->inner; run < w->count; run += w->channels * w->inner) \
    for (size_t i = run; i < run + w->inner; i++)

static inline float rounding_error(const char *state, const struct scaled_weight *w, size_t channel, struct grid grid) {
  float sum = 0;
  FOR_CHANNEL(i, w, channel) {
    float real = float_at(state, w->values, i);
    float error = (level_of(real, grid, &w->scheme) - grid.zero) * grid.scale - real;
    sum += error * error;
  }
  return sum;
}

/* Gives a channel a new scale if it has outgrown the file's or left it mostly empty, and that halves the error. */
static inline void scale_weight(char *state, const struct scaled_weight *w) {
  for (size_t channel = 0; channel < w->channels; channel++) {
    struct grid own = {most(float_at(CONSTANTS, w->own_scale, channel), SMALLEST_SCALE),
                       float_at(CONSTANTS, w->own_zero, channel)};
    float low = (w->scheme.first - own.zero) * own.scale, high = (w->scheme.last - own.zero) * own.scale;
    float lowest = INFINITY, highest = -INFINITY;
    FOR_CHANNEL(i, w, channel) {
      lowest = least(lowest, float_at(state, w->values, i)), highest = most(highest, float_at(state, w->values, i));
    }
    bool is_outgrown = lowest <= low - own.scale / 2 || highest >= high + own.scale / 2;
    if (is_outgrown || most(highest, 0) - least(lowest, 0) < (high - low) / 4) {
      struct grid fitted =
          spanning(&w->scheme, own.zero, least(lowest, low / MOST_SHRINKING), most(highest, high / MOST_SHRINKING));
      float before = rounding_error(state, w, channel, own);
      if (before > 2 * rounding_error(state, w, channel, fitted) || (is_outgrown && isinf(before))) own = fitted;
    }
    set_grid(state, &w->scheme, channel, own);
  }
}

/* How far a range extends below zero (side 0) or above it (side 1). */
static inline float edge_of(const struct scheme *scheme, struct grid grid, int side) {
  return fabsf(((side ? scheme->last : scheme->first) - grid.zero) * grid.scale);
}

/* For activations that reached to `original` under the file's weights. What the file clamped stays clamped. */
static inline float wanted_edge(const struct moving_range *r, int side, float original, float reach) {
  float edge = edge_of(&r->scheme, r->own, side), used = least(original, edge);
  if (edge == 0) return 0;
  float growth = most(reach / most(1.02f * original, edge), 1);
  if (growth * edge > original) growth = most(reach / edge, 1);
  if (r->is_activation || (r->is_round && original > edge + r->own.scale)) growth = 1;
  return edge * most(reach < used / 2 ? reach / used : growth, 1.0f / MOST_SHRINKING);
}

/* A range grows at once, and shrinks by this share of the way. Returns whether it moved far. */
static inline bool move_range(char *state, const struct moving_range *r, const float *original, const float *reach,
                              float shrinking) {
  float edges[2], before = 0, change = 0, from_own = 0;
  for (int side = 0; side < 2; side++) {
    if (!(original[side] < 5e14f && reach[side] < 5e14f)) return false;
    float present = edge_of(&r->scheme, grid_in(state, &r->scheme, 0), side);
    float wanted = wanted_edge(r, side, original[side], reach[side]);
    edges[side] = most(wanted, present + shrinking * (wanted - present));
    before += present, change = most(change, fabsf(edges[side] - present));
    from_own = most(from_own, fabsf(edges[side] - edge_of(&r->scheme, r->own, side)));
  }
  if (change > r->own.scale / MOST_SHRINKING) {
    bool is_own = from_own <= r->own.scale;
    set_grid(state, &r->scheme, 0, is_own ? r->own : spanning(&r->scheme, r->own.zero, -edges[0], edges[1]));
  }
  return fabsf((edges[0] + edges[1]) / before - 1) > 0.1f;
}

#if RANGES
/* Finds how far the batch's activations reach, under the weights of `state`. */
static enum result measure(const struct plan *plan, void *arena, const void *state, const void *const *batch,
                           float *reaches) {
  memset(reaches, 0, 2 * RANGES * sizeof *reaches);
  for (int run = 0; run < RUNS_IN_A_BATCH; run++) {
    float found[2 * RANGES];
    const void *arguments[ARGUMENTS];
    for (int i = 0; i < plan->arguments - 1; i++) arguments[i] = (const char *)batch[i] + run * plan->strides[i];
    arguments[plan->arguments - 1] = found;
    enum result result = execute(plan, arena, state, arguments);
    if (result != DONE) return result;
    for (int i = 0; i < 2 * RANGES; i++) reaches[i] = most(reaches[i], found[i]);
  }
  return DONE;
}

/* After updates 1, 2, 4, 8 and every 16th, since it costs two forward passes. */
static void move_ranges(const struct plan *plan, const struct moving_range *ranges, char *arena,
                        const void *const *batch) {
  struct state_header header;
  memcpy(&header, arena, sizeof header);
  if (header.updates % UPDATES_BETWEEN && header.updates & (header.updates - 1)) return;
  float original[2 * RANGES], reaches[2 * RANGES];
  if (measure(plan, arena, (const char *)CONSTANTS + ORIGINAL_OFFSET, batch, original) != DONE) return;
  /* A range that moves far changes what reaches the later ones, which must then be measured again. */
  bool has_moved = true;
  for (int pass = 0; pass < RANGES && has_moved && measure(plan, arena, arena, batch, reaches) == DONE; pass++) {
    has_moved = false;
    for (int i = 0; i < RANGES; i++) {
      has_moved |= move_range(arena, ranges + i, original + 2 * i, reaches + 2 * i, pass ? 0 : 0.1f);
    }
  }
}
#endif
