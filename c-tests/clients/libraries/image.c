/* A library with the kernels' image among its constants. */
__asm__(".pushsection .rodata\n.globl image\nimage: .incbin \"kernels.ptx\"\n.byte 0\n.popsection");
