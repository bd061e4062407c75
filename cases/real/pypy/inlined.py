"""Calls that are inlined three deep, with no machine frame of their own."""


def leaf(x):
    return x * 3 + 1


def middle(x):
    return leaf(x) ^ leaf(x + 1)


def outer(x):
    return middle(x) & 0xFFFF


def run():
    total = 0
    for i in range(100):
        total += outer(i)
    return total
