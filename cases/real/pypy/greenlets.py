"""Greenlets that start, switch at different depths, are thrown into and end."""

from greenlet import getcurrent, greenlet

WARM_UP = 3000


def pause(x):
    return getcurrent().parent.switch(x + 1)


def square(x):
    return x * x


def produce():
    total = 0
    for i in range(60):
        total += square(i)
    pause(total)


def relay(x):
    return pause(-x)


def consume():
    while True:
        relay(2)


def run():
    producer, consumer = greenlet(produce), greenlet(consume)
    producer.switch()
    consumer.switch()
    producer.switch()
    consumer.throw()
