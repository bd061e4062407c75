"""Parks threads in known places until its input ends, then prints their stacks as Python sees them.

    pypy3 parked.py PROFILE [keep]

It writes a vmprof profile, and with `keep` leaves that open.
"""

import os
import sys
import threading
import time

import _vmprof
from greenlet import getcurrent, greenlet

ROUNDS = 20_000
never, _ = os.pipe()
always = os.open("/dev/zero", os.O_RDONLY)


def größe(source):
    return os.read(source, 1)


def nest(depth, source):
    return nest(depth - 1, source) if depth else größe(source)


def own_loop(sources):
    for source in sources:
        nest(2, source)


def jitted():
    rows = [[always] * 3] * ROUNDS + [[always, always, never]]
    for row in rows:
        own_loop(row)


def recursive():
    for source in [always] * ROUNDS + [never]:
        nest(20, source)


def interpreted():
    nest(3, never)


def suspended():
    getcurrent().parent.switch()
    jitted()


def in_a_greenlet():
    """It is resumed from other frames than those that lay beneath it when it started."""
    task = greenlet(suspended)
    task.switch()
    max([task], key=greenlet.switch)


def own_stack(thread):
    frame, names = sys._current_frames()[thread.ident], []
    # PyPy links a greenlet's frames to those of its parent, which are not running.
    while frame and frame.f_code.co_name != "_greenlet_start":
        if frame.f_code.co_filename == own_stack.__code__.co_filename:
            names.append(f"{frame.f_code.co_name}:{frame.f_code.co_firstlineno}")
        frame = frame.f_back
    return " ".join(names)


def is_parked(thread):
    with open(f"/proc/self/task/{thread.native_id}/syscall") as file:
        return file.read().split()[1:2] == [hex(never)]


targets = (interpreted, jitted, recursive, in_a_greenlet)
threads = [threading.Thread(target=target, daemon=True) for target in targets]
for thread in threads:
    thread.start()
    while not is_parked(thread):
        time.sleep(0.01)
profile = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
_vmprof.enable(profile, 0.9, 0, 0, 0, 0)
_vmprof.disable()
if "keep" not in sys.argv[2:]:
    os.close(profile)
print("ready", flush=True)
sys.stdin.read()
for thread in threads:
    print(thread.native_id, own_stack(thread))
