"""Guards that fail inside inlined functions and get no bridge, so that the interpreter takes over."""

import pypyjit

pypyjit.set_param(trace_eagerness=1_000_000)


def rare(x):
    return -x


def leaf(x):
    if x == 7:
        return rare(x)
    return x


def middle(x):
    return leaf(x) + 1


def run():
    total = 0
    for i in range(12):
        total += middle(i)
    return total
