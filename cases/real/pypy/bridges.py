"""Guards inside inlined functions that fail often enough to get bridges."""


def even(x):
    return x // 2


def odd(x):
    return 3 * x + 1


def step(x):
    if x % 2 == 0:
        return even(x)
    if x % 3 == 0:
        return odd(even(x))
    return odd(x)


def run():
    total = 0
    for i in range(100):
        total += step(i)
    return total
