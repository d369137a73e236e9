/* One segment. Code and data are on separate pages, because qemu is slow to write to a page that it has translated. */
ENTRY(_start)
PHDRS { all PT_LOAD FLAGS(7); }
SECTIONS {
    . = 0x10000;
    .text : { *(.text .text.*) } :all
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) } :all
    .data : ALIGN(4096) { *(.data .data.*) __global_pointer$ = . + 0x800; *(.sdata .sdata.*) } :all
    .tbss : { thread_storage = .; *(.tdata .tdata.* .tbss .tbss.*) } :all
    .bss : {
        . += 64; /* for .tbss, which holds errno and takes no space by itself */
        *(.sbss .sbss.* .bss .bss.* COMMON)
        . = ALIGN(4096); code_start = .; . += 128K; code_end = .;
        __heap_start = .; . += 512K; __heap_end = .;
        . += 64K; stack_top = .;
    } :all
}
