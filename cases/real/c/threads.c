/* One busy thread beside an idle one and a child process. With an argument it
 * never ends; it prints the ids of both processes first. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static volatile int forever, sink;

__attribute__((noinline)) int fibonacci(int n) {
    sink++;
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

static void *busy(void *unused) {
    do
        sink = fibonacci(8);
    while (forever);
    return unused;
}

int main(int count, char **arguments) {
    (void)arguments;
    forever = count > 1;
    pid_t child = fork();
    while (child == 0)
        pause();
    printf("pids %d %d\n", getpid(), child);
    fflush(stdout);
    pthread_t thread;
    pthread_create(&thread, 0, busy, 0);
    return pthread_join(thread, 0);
}
