/* The kernels on whatever the compiler targets by default, with no intrinsics. */
#define ISA baseline
#ifndef LANES /* -DLANES=16 -DREGISTERS=32 runs the shapes of AVX-512 on any CPU. */
#define LANES 4
#define REGISTERS 16
#endif
#include "kernels/all.h"
