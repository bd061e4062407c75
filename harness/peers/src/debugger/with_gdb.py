"""Walks core files in gdb."""

from collections.abc import Iterator

import gdb
from session import Found, serve


def load(path: str) -> None:
    gdb.execute("core-file", to_string=True)
    gdb.execute(f"file {path}", to_string=True)


def walk(path: str) -> Iterator[Found]:
    gdb.execute(f"core-file {path}", to_string=True)
    # gdb may take the new core for one that it has closed, and keep what it read of that one's stack.
    gdb.execute("maintenance flush dcache", to_string=True)
    try:
        frame = gdb.newest_frame()
        while frame:
            yield frame.pc(), int(frame.read_register("sp"))
            reason, frame = frame.unwind_stop_reason(), frame.older()
        if reason not in (gdb.FRAME_UNWIND_NO_REASON, gdb.FRAME_UNWIND_OUTERMOST):
            yield gdb.frame_stop_reason_string(reason)
    except gdb.error as error:
        yield str(error)


for setting in "confirm off", "backtrace past-main on", "backtrace past-entry on", "osabi GNU/Linux":
    gdb.execute(f"set {setting}")
serve(gdb.VERSION, load, walk)
