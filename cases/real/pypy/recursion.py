"""Recursion: inlined, through call_assembler, mutual, and from within a function's own loop."""

WARM_UP = 3000


def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


def down(n):
    if n == 0:
        return 0
    return down(n - 1)


def is_even(n):
    return n == 0 or is_odd(n - 1)


def is_odd(n):
    return n != 0 and is_even(n - 1)


def tree(depth):
    total = 1
    for _ in range(depth):
        total += tree(depth - 1)
    return total


def run():
    return fibonacci(7) + down(25) + is_even(21) + tree(3)
