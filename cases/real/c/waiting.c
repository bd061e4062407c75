/* Waits for its input to end, in calls that any stop would interrupt. Meanwhile one thread
 * sends another signals, each of which must arrive. It exits 0 if nothing was disturbed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static sem_t arrived;

static void on_signal(int number) { sem_post(&arrived); }

static void *receive(void *unused) {
    for (;;) pause();
}

static void *send_signals(void *receiver) {
    for (;;) {
        struct timespec limit = {time(NULL) + 60, 0};
        pthread_kill(*(pthread_t *)receiver, SIGUSR1);
        if (sem_timedwait(&arrived, &limit)) exit(4);
    }
}

__attribute__((noinline)) int await_input(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int poll = epoll_create1(0);
    epoll_ctl(poll, EPOLL_CTL_ADD, 0, &event);
    puts("ready");
    fflush(stdout);
#ifdef __x86_64__
    return epoll_wait(poll, &event, 1, -1) == 1 ? 0 : 3;
#else
    return read(0, &event, 1) ? 3 : 0;
#endif
}

int main(int count, char **arguments) {
    static pthread_t receiver, sender;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (count > 1) prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_NAME, "a\033[2Jname");
    sem_init(&arrived, 0, 0);
    signal(SIGUSR1, on_signal);
    pthread_create(&receiver, NULL, receive, NULL);
    pthread_create(&sender, NULL, send_signals, &receiver);
    exit(await_input());
}
