"""Code from the standard library, whose functions publish their calls too."""

import bisect
import fractions
import heapq
import json
import random
import re
import textwrap

PUBLISH = ["fractions", "heapq", "random", "textwrap"]
WARM_UP = 3000

TEXT = "a profiler that loses frames in a prologue blames the wrong caller"
generator = random.Random(1)


def run():
    heap = []
    for i in range(1, 5):
        heapq.heappush(heap, fractions.Fraction(generator.randrange(1, 9), i))
    least = heapq.heappop(heap) + heapq.heappop(heap)
    lines = textwrap.wrap(TEXT, 24)
    words = sorted(re.findall(r"\w+", lines[0]))
    return json.dumps([str(least), bisect.bisect(words, "m")])
