// All the runtime that the bare-metal test has: it calls main, and gives the result to the emulator.
    .global _start
_start:
    bl main
    mov x8, #93
    svc #0
    .section .note.GNU-stack, "", %progbits
