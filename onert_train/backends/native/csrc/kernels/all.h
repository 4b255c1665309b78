/* Every kernel, for the instruction set that the including file describes. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "../kernel.h"

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)

/* Pragmas rather than flags, so that one command line compiles every file. */
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#ifdef OT_KERNEL_FILES
#include OT_KERNEL_FILES
#else
#include "activations.h"
#include "attention.h"
#include "batch_norm.h"
#include "bfloat_gemm.h"
#include "chain.h"
#include "concat.h"
#include "depthwise.h"
#include "dot_products.h"
#include "elementwise.h"
#include "gemm.h"
#include "indexing.h"
#include "integer.h"
#include "integer_depthwise.h"
#include "integer_gemm.h"
#include "integer_layer.h"
#include "labels.h"
#include "low_precision.h"
#include "output_layer.h"
#include "paging.h"
#include "pooling.h"
#include "quantization.h"
#include "recurrent.h"
#include "reduction.h"
#include "resample.h"
#include "rope.h"
#include "rows.h"
#include "scalar.h"
#include "step.h"
#include "stored.h"
#include "transpose.h"
#include "winograd.h"
#endif

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

#define ENTRY(kernel) kernel##_kernel,
static void (*const table[])(const struct call *) = {OT_KERNELS(ENTRY)};

#ifndef HAS_BFLOATS
#define HAS_BFLOATS() 0
#endif
static int has_bfloats(void) { return HAS_BFLOATS() != 0; }

#define DEFINE_NAMED(isa) const struct ot_kernels ot_##isa = {{#isa, LANES, TILE_VECTORS, has_bfloats}, table}
#define DEFINE(isa) DEFINE_NAMED(isa)
DEFINE(ISA);
