/* Prints how many CPUs it may use, and then how many a thread that it starts may. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

static void *count(void *result) {
    cpu_set_t set;
    *(int *)result = sched_getaffinity(0, sizeof set, &set) ? -1 : CPU_COUNT(&set);
    return NULL;
}

int main(void) {
    int own, inherited;
    pthread_t thread;
    count(&own);
    if (pthread_create(&thread, NULL, count, &inherited) || pthread_join(thread, NULL)) return 1;
    printf("%d and %d CPUs\n", own, inherited);
    return 0;
}
