// Runs one call of the real launcher, with no C library and no Python. See emulation.py.
// Standard input is a memory image. It starts with these words: the launcher's three arguments,
// then the address of each guard page, then 0.

        .globl _start
_start: mov x0, #0
        mov x1, #0
        mov x2, #2                  // SEEK_END
        mov x8, #62                 // lseek
        svc #0
        mov x1, x0
        ldr x0, =IMAGE
        mov x2, #3                  // PROT_READ | PROT_WRITE
        mov x3, #0x11               // MAP_SHARED | MAP_FIXED
        mov x4, #0
        mov x5, #0
        mov x8, #222                // mmap
        svc #0
        mov x19, x0
        add x20, x19, #24

guard:  ldr x0, [x20], #8
        cbz x0, run
        ldr x1, =PAGE
        mov x2, #0                  // PROT_NONE
        mov x8, #226                // mprotect
        svc #0
        cbz x0, guard
        brk #0

run:    ldp x0, x1, [x19]
        ldr x2, [x19, #16]
        bl launch
        mov x8, #93                 // exit
        svc #0

// An "object" is an address and a length.
        .globl PyObject_GetBuffer
PyObject_GetBuffer:
        ldp x2, x3, [x0]
        str x2, [x1]
        str x3, [x1, #16]
        mov x0, #0
        ret

// With one thread and bare integers, the rest only have to return their argument.
        .irp name, PyBuffer_Release, PyEval_SaveThread, PyEval_RestoreThread, PyLong_AsVoidPtr, PyBool_FromLong, PyThread_acquire_lock, PyThread_acquire_lock_timed, PyThread_release_lock, PyThread_tss_get
        .globl \name
\name:  ret
        .endr
