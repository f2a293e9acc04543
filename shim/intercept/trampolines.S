/* The two things that C cannot say: a jump that keeps the caller's return address, and many entry
 * points for one function. */
#include "shim/core/trampolines.h"

        .text
        .globl  dlsym
        .type   dlsym, @function
dlsym:
        .cfi_startproc
        endbr64
        push    %rdi
        .cfi_adjust_cfa_offset 8
        push    %rsi
        .cfi_adjust_cfa_offset 8
        sub     $8, %rsp
        .cfi_adjust_cfa_offset 8
        call    lookup_choose_dlsym
        add     $8, %rsp
        .cfi_adjust_cfa_offset -8
        pop     %rsi
        .cfi_adjust_cfa_offset -8
        pop     %rdi
        .cfi_adjust_cfa_offset -8
        jmp     *%rax
        .cfi_endproc
        .size   dlsym, . - dlsym

/* Each stub passes its number as the eighth floating-point argument, which no driver call has. */
        .globl  opaque_stubs
        .hidden opaque_stubs
        .balign OPAQUE_STUB_SIZE
opaque_stubs:
        .set    number, 0
        .rept   OPAQUE_STUB_COUNT
        .balign OPAQUE_STUB_SIZE
        endbr64
        mov     $number, %r11d
        jmp     1f
        .set    number, number + 1
        .endr
1:      cvtsi2sd %r11d, %xmm7
        jmp     opaque_call

        .section .note.GNU-stack, "", @progbits
