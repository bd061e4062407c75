"""Interpreted functions that call each other until the stack is full."""

import itertools
import sys

import pypyjit

WARM_UP = 0
pypyjit.set_param("off")
# Which of the interpreter's checks finds the stack full depends on the limit.
limits = itertools.cycle(range(8, 13))


def up(n):
    return down(n + 1) + 1


def down(n):
    return up(n + 1) + 1


def run():
    sys.setrecursionlimit(next(limits))
    try:
        down(0)
    except RecursionError:
        sys.setrecursionlimit(1000)
