"""Runs random pure functions, and now and then waits for a byte of input in the middle of one.

    pypy3 branching.py PROFILE SEED

After each byte it prints its own stack. Unlike a function that publishes its path, these
have no side effect, so the optimiser lets a guard resume at an earlier one in another function.
"""

import os
import random
import sys

import _vmprof

FUNCTIONS = 8
generator = random.Random(int(sys.argv[2]))
zero = os.open("/dev/zero", os.O_RDONLY)


def probe(source):
    if os.read(source, 1) != b"\0":
        frame, names = sys._getframe(), []
        while frame:
            names.append(frame.f_code.co_name)
            frame = frame.f_back
        print(*names, flush=True)
    return 1


def call(caller):
    """A call of a later function, or of any while there is fuel."""
    callee = generator.randrange(FUNCTIONS + 2)
    if callee >= FUNCTIONS:
        return "probe(source)"
    plain = f"f{callee}(x * {generator.choice([3, 5, 7])} % 1009, fuel - 1, source)"
    return plain if callee > caller else f"({plain} if fuel > 0 else probe(source))"


def function(number):
    test = f"x % {generator.choice([2, 3])} == 0"
    before = generator.choice(["pass", "x += small(x)", "x += small(small(x))"])
    return f"""
def f{number}(x, fuel, source):
    {before}
    if {test}:
        return {call(number)} + small(x)
    return {call(number)}
"""


def small(x):
    return 1 if x % 5 else 2


def main():
    rounds = 0
    while True:
        rounds += 1
        f0(rounds % 1009, 3, 0 if rounds > 150_000 and rounds % 101 == 0 else zero)  # noqa: F821


exec("".join(map(function, range(FUNCTIONS))))  # noqa: S102
_vmprof.enable(os.open(sys.argv[1], os.O_RDWR | os.O_CREAT), 0.9, 0, 0, 0, 0)
_vmprof.disable()
print("ready", flush=True)
main()
