"""Walks core files in lldb, which cannot say that it stopped early."""

from collections.abc import Iterator

import lldb
from session import Found, serve

debugger = lldb.SBDebugger.Create()


def load(path: str) -> None:
    debugger.DeleteTarget(debugger.GetSelectedTarget())
    debugger.SetSelectedTarget(debugger.CreateTarget(path))


def walk(path: str) -> Iterator[Found]:
    error = lldb.SBError()
    process = debugger.GetSelectedTarget().LoadCore(path, error)
    if error.Fail():
        raise RuntimeError(error.GetCString())
    thread, index = process.GetThreadAtIndex(0), 0
    while frame := thread.GetFrameAtIndex(index):
        yield frame.GetPC(), frame.GetSP()
        index += 1
    # Earlier cores would stay in memory.
    lldb.SBDebugger.MemoryPressureDetected()


serve(debugger.GetVersionString().split()[2], load, walk)
