/* Signal handlers: nested, on an alternate stack, for a fault, and left by
 * siglongjmp. */
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>

static sigjmp_buf recover;
static volatile int handled;
static int *volatile nowhere;

static void inner(int signal) {
    handled += signal == SIGUSR2;
}

static void outer(int signal, siginfo_t *info, void *context) {
    (void)context;
    raise(SIGUSR2);
    handled += signal == info->si_signo;
}

static void fault(int signal) {
    handled++;
    siglongjmp(recover, signal);
}

/* The fault is at or near its first instruction. */
__attribute__((noinline)) static int load(int *pointer) {
    return *pointer;
}

int main(void) {
    stack_t alternate = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    struct sigaction on_usr1 = {.sa_sigaction = outer, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    struct sigaction on_segv = {.sa_handler = fault, .sa_flags = SA_ONSTACK};
    sigaltstack(&alternate, 0);
    sigaction(SIGUSR1, &on_usr1, 0);
    sigaction(SIGSEGV, &on_segv, 0);
    signal(SIGUSR2, inner);
    signal(SIGHUP, SIG_IGN);
    raise(SIGHUP);
    raise(SIGUSR1);
    if (!sigsetjmp(recover, 1))
        handled += load(nowhere);
    return handled != 3;
}
