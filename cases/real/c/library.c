/* Calls into the C library and back: qsort with a callback, printf through lazily
 * bound PLT stubs, malloc, and a longjmp out of a sort that is under way. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static jmp_buf escape;
static int comparisons, patience;

static int compare(const void *a, const void *b) {
    if (++comparisons == patience)
        longjmp(escape, 1);
    return *(const int *)a - *(const int *)b;
}

__attribute__((noinline)) static int sort(int count) {
    int numbers[count];
    for (int i = 0; i < count; i++)
        numbers[i] = i * 37 % 23;
    qsort(numbers, count, sizeof *numbers, compare);
    return numbers[count - 1];
}

int main(void) {
    struct timespec now;
    char *text = malloc(64);
    snprintf(text, 64, "largest %d, ratio %.2f", sort(20), comparisons / 20.0);
    patience = comparisons + 10;
    if (!setjmp(escape))
        sort(30);
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%s, %zu bytes, escaped after %d\n", text, strlen(text), comparisons);
    free(text);
    return comparisons != patience;
}
