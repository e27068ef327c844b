// Every library starts with this. Windows needs two things that a compiler's start-up code would supply.
#ifdef _WIN32
int DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }

// The stack grows only a page at a time, so a function with a large frame first calls this to touch each page.
#ifdef __x86_64__
__asm__(".text\n .globl ___chkstk_ms\n ___chkstk_ms:\n"  // rax is the frame's size.
        "push %rax\n push %rcx\n lea 24(%rsp), %rcx\n"
        "1: sub $4096, %rcx\n test %ecx, (%rcx)\n sub $4096, %rax\n jg 1b\n"
        "pop %rcx\n pop %rax\n ret");
#else
__asm__(".text\n .globl __chkstk\n __chkstk:\n"  // x15 is the frame's size in units of 16 bytes.
        "lsl x16, x15, #4\n mov x17, sp\n"
        "1: sub x17, x17, #4096\n ldr xzr, [x17]\n subs x16, x16, #4096\n b.gt 1b\n"
        "ret");
#endif
#endif
