"""Exceptions that leave inlined functions, loops in other machine frames, and C helpers."""

WARM_UP = 1000


class Rejected(Exception):
    pass


def check(x):
    if x % 5 == 4:
        raise Rejected(x)
    return x


def scan(n):
    total = 0
    for i in range(n):
        total += check(i)
    return total


def look_up(table, key):
    try:
        return table[key]
    except KeyError:
        return 0


def run():
    total, table = 0, {0: 1, 2: 3}
    for i in range(12):
        try:
            total += scan(i % 7) + look_up(table, i % 4) + 8 // (i % 6)
        except (Rejected, ZeroDivisionError):
            total += 1
    return total
