"""Out-of-line code: lists that grow, a nursery that fills, and the write barrier."""


class Node:
    def __init__(self, value):
        self.value = value


old = [None] * 8


def keep(items, x):
    items.append(x)


def replace(x):
    old[x % 8] = Node([x] * 300)


def run():
    items = []
    for i in range(40):
        keep(items, i)
        replace(i)
    return items
