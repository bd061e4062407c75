"""A thread other than the first, which hands the lock to one that has Python frames of its own."""

import time


def pause():
    time.sleep(0)


def leaf(x):
    return x * 3


def work(x):
    if x % 16 == 0:
        pause()
    return leaf(x)


def run():
    total = 0
    for i in range(64):
        total += work(i)
    return total


def background():
    while True:
        time.sleep(min(0.05 * i for i in (1, 2)))
