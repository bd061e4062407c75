"""What the scripts for gdb and lldb share."""

import itertools
import os
from collections.abc import Callable, Iterator

# A frame's pc and sp, or the reason why the walk stops early.
Found = tuple[int, int] | str


def say(text: str) -> None:
    with open(os.dup(1), "w") as out:
        print("framecheck:", text.replace("\n", " "), file=out)


def serve(version: str, load: Callable[[str], None], walk: Callable[[str], Iterator[Found]]) -> None:
    say(version)
    with open(os.dup(0)) as requests:
        for request, path, most in map(str.split, requests):
            if request == "program":
                load(path)
                say("")
                continue
            found = list(itertools.islice(walk(path), int(most)))
            frames = [f"{it[0]} {it[1]}" for it in found if isinstance(it, tuple)]
            say(" ".join(frames) + ";" + "".join(it for it in found if isinstance(it, str)))
