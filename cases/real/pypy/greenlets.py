"""Greenlets that start, switch at different depths, are thrown into and end."""

from greenlet import getcurrent, greenlet

WARM_UP = 3000


def pause(x):
    return getcurrent().parent.switch(x + 1)


def produce():
    pause(1)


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
