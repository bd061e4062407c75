"""Greenlets at equal and unequal depths, and one that starts and ends in each round."""

from greenlet import getcurrent, greenlet

WARM_UP = 3000


def leaf(x):
    return x + 1


def pause(x):
    return getcurrent().parent.switch(leaf(x))


def produce():
    for i in range(2):
        pause(i)


def consume():
    for i in range(2):
        pause(-i)


def run():
    tasks = [greenlet(produce), greenlet(consume)]
    for _ in range(3):
        for task in tasks:
            task.switch()
