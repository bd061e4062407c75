"""Jitted recursion that runs out of stack, so that the check's slow path never returns."""

import sys

WARM_UP = 3000
sys.setrecursionlimit(20)


def down(n):
    return down(n + 1) + 1


def run():
    try:
        down(0)
    except RecursionError:
        pass
