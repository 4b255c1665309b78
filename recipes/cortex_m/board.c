/* Starts a Cortex-M4 on QEMU's MPS2 board, without the C library's start-up, heap or stdio. */
#include "board.h"

#include <stdint.h>
#include <string.h>

#include "model_train.h"

enum { OPEN = 0x01, PRINT = 0x04, WRITE = 0x05, READ = 0x06, LENGTH = 0x0C, EXIT = 0x18 };
enum { PAINT = 0xA5, OWN_STACK_BYTES = 512 };

extern char data_start[], data_end[], data_in_flash[], bss_start[], bss_end[];
int main(void);

__attribute__((section(".stack"), aligned(8))) static unsigned char stack[MODEL_STACK_BYTES + OWN_STACK_BYTES];

static int ask_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

void stop(bool has_succeeded) {
  for (;;) ask_host(EXIT, (void *)(has_succeeded ? 0x20026 : 0x20023));
}

int open_file(const char *name, bool to_write) {
  int file = ask_host(OPEN, (uintptr_t[]){(uintptr_t)name, to_write ? 5 : 1, strlen(name)});
  if (file < 0) ask_host(PRINT, "cannot open "), ask_host(PRINT, name), stop(false);
  return file;
}

size_t file_bytes(int file) { return (size_t)ask_host(LENGTH, &file); }

bool read_file(int file, void *to, size_t bytes) {
  return ask_host(READ, (uintptr_t[]){(uintptr_t)file, (uintptr_t)to, bytes}) == 0;
}

void write_file(int file, const void *from, size_t bytes) {
  if (ask_host(WRITE, (uintptr_t[]){(uintptr_t)file, (uintptr_t)from, bytes})) stop(false);
}

void report(const char *label, size_t number) {
  char digits[16], *first = digits + sizeof digits;
  *--first = '\0', *--first = '\n';
  do *--first = (char)('0' + number % 10);
  while (number /= 10);
  ask_host(PRINT, label), ask_host(PRINT, ": "), ask_host(PRINT, first);
}

size_t stack_used(void) {
  size_t untouched = 0;
  while (untouched < sizeof stack && ((volatile unsigned char *)stack)[untouched] == PAINT) untouched++;
  return sizeof stack - untouched;
}

static void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Turns the floating-point unit on. */
  __asm__ volatile("dsb; isb");
  memcpy(data_start, data_in_flash, (size_t)(data_end - data_start));
  memset(bss_start, 0, (size_t)(bss_end - bss_start));
  memset(stack, PAINT, MODEL_STACK_BYTES);
  stop(main() == 0);
}

static void fault(void) { ask_host(PRINT, "the processor faulted\n"), stop(false); }

__attribute__((section(".vectors"), used)) static const struct {
  void *stack;
  void (*reset)(void), (*interrupt)(void), (*fault)(void);
} vectors = {stack + sizeof stack, reset, fault, fault};
