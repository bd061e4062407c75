/* Two stacks that hand control back and forth. */
#include <stdlib.h>
#include <ucontext.h>

static ucontext_t scheduler, task;
static volatile int turns;

__attribute__((noinline)) static void yield(ucontext_t *from, ucontext_t *to) {
    swapcontext(from, to);
    turns++;
}

static void run(void) {
    for (;;)
        yield(&task, &scheduler);
}

int main(void) {
    getcontext(&task);
    task.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    makecontext(&task, run, 0);
#ifdef FOREVER
    for (;;)
        yield(&scheduler, &task);
#endif
    for (int i = 0; i < 3; i++)
        yield(&scheduler, &task);
    return turns != 5;
}
