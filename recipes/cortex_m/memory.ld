/* A part with 64 KiB of RAM, at the addresses of QEMU's MPS2 board. What does not fit does not link. */
MEMORY {
  FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 1M
  RAM (rw) : ORIGIN = 0x20000000, LENGTH = DEFINED(ram_bytes) ? ram_bytes : 64K
}

SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) } > FLASH
  .rodata : { *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  /* First, so that an overflow leaves the RAM and faults. There is no heap. */
  .stack (NOLOAD) : { *(.stack) } > RAM
  .data : { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
  .bss (NOLOAD) : { bss_start = .; *(.bss* COMMON) bss_end = .; } > RAM
  data_in_flash = LOADADDR(.data);
}
