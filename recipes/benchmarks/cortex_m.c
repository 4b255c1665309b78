/* The least that starts a Cortex-M4 on QEMU's MPS2 board: a vector table, and the floating-point unit. */
#include <stdint.h>

void _start(void);

static void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
  __asm__ volatile("dsb; isb");
  _start();
}

__attribute__((section(".vectors"), used)) const struct {
  uintptr_t stack;
  void (*reset)(void);
} vectors = {0x22000000, reset};
