"""Generators that are resumed by loops, by `next`, by `send` and by built-in functions."""

WARM_UP = 1500


def square(x):
    return x * x


def squares(n):
    for i in range(n):
        yield square(i)


def pairs(source):
    for value in source:
        yield value
        yield -value


def running_total():
    total = 0
    while True:
        value = yield total
        total += value


def run():
    adder = running_total()
    next(adder)
    for value in pairs(squares(8)):
        adder.send(value)
    adder.close()
    squares(1).close()
    return sum(squares(8)) + len(list(squares(8)))
