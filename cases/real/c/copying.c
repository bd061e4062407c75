/* Coroutines that share the thread's stack, and copy their frames off it and back. The switch
 * moves the stack pointer and then copies. With -DJUMP it copies first, and ends in a longjmp.
 * With -DLATE, so much runs first that a trace from a function has not seen its callers. */
#include <alloca.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#define OPAQUE __attribute__((noipa))

struct coroutine {
    char *sp, *top, *frames;
    jmp_buf registers;
};

static struct coroutine scheduler, tasks[3], *current = &scheduler, *next;
static volatile int turns;

/* Returns where the next coroutine's frames go, if there is one. */
OPAQUE static char *save(char *sp) {
    current->sp = sp;
    current->frames = malloc(current->top - sp);
    memcpy(current->frames, sp, current->top - sp);
    return next ? next->sp : NULL;
}

OPAQUE static int restore(char *sp) {
    current = next;
    memcpy(sp, current->frames, current->top - sp);
    free(current->frames);
    return 1;
}

#ifdef JUMP
OPAQUE static char *beneath(void) { return __builtin_frame_address(0); }

OPAQUE static void land(void) {
    restore(next->sp);
    _longjmp(current->registers, 1);
}

OPAQUE static int transfer(char *(*save)(char *), int (*restore)(char *)) {
    if (_setjmp(current->registers))
        return 1;
    char *sp = beneath(), *wanted = save(sp);
    if (wanted) {
        *(volatile char *)alloca(wanted < sp ? sp - wanted + 256 : 256) = 0;
        land();
    }
    return 0;
}
#else
/* Returns 0 if `save` has found nothing to switch to. Its unwind table is false, as PyPy's is. */
int transfer(char *(*save)(char *), int (*restore)(char *));
__asm__(".pushsection .text; .p2align 2; .type transfer, %function; transfer: .cfi_startproc\n"
#if defined __x86_64__
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; push %rsi\n"
        "mov %rsi, %rbx; mov %rdi, %rax; mov %rsp, %rdi; call *%rax; test %rax, %rax; jz 1f\n"
        "mov %rax, %rsp; mov %rax, %rdi; call *%rbx\n"
        "1: pop %rsi; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret\n"
#elif defined __aarch64__
        "stp x29, x30, [sp, -96]!; stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]\n"
        "stp x23, x24, [sp, 48]; stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]\n"
        "mov x19, x1; mov x1, x0; mov x0, sp; blr x1; cbz x0, 1f\n"
        "mov sp, x0; blr x19\n"
        "1: ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]\n"
        "ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]; ldp x29, x30, [sp], 96; ret\n"
#else
        "push {r3-r11, lr}; mov r4, r1; mov r1, r0; mov r0, sp; blx r1; cmp r0, #0; beq 1f\n"
        "mov sp, r0; blx r4\n"
        "1: pop {r3-r11, pc}\n"
#endif
        ".cfi_endproc; .size transfer, . - transfer; .popsection");
#endif

OPAQUE static void switch_to(struct coroutine *to) {
    next = to;
    transfer(save, restore);
    turns++;
}

/* The creator returns from here when the task first switches back. The task never does. */
OPAQUE static void split(struct coroutine *task, void (*body)(void)) {
    next = NULL;
    if (__builtin_expect(transfer(save, restore), 1))
        return;
    current = task;
    body();
    next = &scheduler;
    transfer(save, restore);
    abort();
}

OPAQUE static void start(struct coroutine *task, void (*body)(void)) {
    char top;
    task->top = &top;
    split(task, body);
    turns++;
}

OPAQUE static void descend(int depth) {
    if (depth)
        descend(depth - 1);
    else
        switch_to(&scheduler);
    turns++;
}

/* These two are suspended with the same stack pointer, beneath different callers. */
OPAQUE static void left(void) {
    descend(1);
    descend(1);
    turns += 2;
}

OPAQUE static void right(void) {
    descend(1);
    descend(1);
    turns += 3;
}

OPAQUE static void deep(void) {
    descend(12);
    descend(0);
    turns++;
}

/* Its frames overwrite those that lay beneath the tasks when they started. */
OPAQUE static void resume_from(int depth, struct coroutine *task) {
    if (depth)
        resume_from(depth - 1, task);
    else
        switch_to(task);
    turns++;
}

OPAQUE static void schedule(void) {
    void (*bodies[])(void) = {left, right, deep};
    for (int i = 0; i < 3; i++)
        start(&tasks[i], bodies[i]);
    for (int i = 0; i < 6; i++)
        resume_from(i, &tasks[i % 3]);
    turns++;
}

int main(void) {
    char top;
    scheduler.top = &top;
#ifdef LATE
    for (volatile int i = 0; i < 20000; i++)
        ;
#endif
    schedule();
    return turns != 65;
}
