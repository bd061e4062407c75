"""Inlined functions that go on in loops of their own, each in another machine frame."""


def term(x):
    return x * x


def row(n):
    total = 0
    for i in range(n):
        total += term(i)
    return total


def table(n):
    total = 0
    for i in range(n):
        total += row(i + 2)
    return total


def run():
    total = 0
    for i in range(20):
        total += table(i % 3 + 2)
    return total
