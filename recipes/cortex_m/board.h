/* What the firmware asks of its board. Here the host's files stand in for a memory card, by Arm's semihosting. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

int open_file(const char *name, bool to_write);
size_t file_bytes(int file);
bool read_file(int file, void *to, size_t bytes); /* False at its end. */
void write_file(int file, const void *from, size_t bytes);

void report(const char *label, size_t number);
size_t stack_used(void);
_Noreturn void stop(bool has_succeeded);
