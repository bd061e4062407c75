"""Calls from jitted code to C: with the lock held, with it released, and back into Python."""

import math

import cffi

ffi = cffi.FFI()
ffi.cdef(
    """
    int snprintf(char *, size_t, const char *, long, long, long, long, long, long, long);
    void qsort(int *, size_t, size_t, int (*)(int *, int *));
    long labs(long);
    """
)
libc = ffi.dlopen(None)
text = ffi.new("char[]", 64)
numbers = ffi.new("int[]", 3)


@ffi.callback("int(int *, int *)")
def compare(a, b):
    return a[0] - b[0]


def wave(x):
    return math.sin(x)


def magnitude(x):
    return libc.labs(-x)


def on_the_stack(x):
    return libc.snprintf(text, 64, b"%ld", x, 2, 3, 4, 5, 6, 7)


def sort(x):
    numbers[0] = x
    libc.qsort(numbers, 3, 4, compare)


def run():
    total = 0
    for i in range(20):
        total += wave(i) + magnitude(i) + on_the_stack(i)
        sort(i)
    return total
