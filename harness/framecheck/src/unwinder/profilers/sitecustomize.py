"""Starts vmprof in a PyPy that framecheck traces, with its timer cancelled."""

import importlib
import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))


def names_in(path: str) -> bytes:
    """A profile's records of names. Each is the byte 2, an id, a length and a text."""
    with open(path, "rb") as file:
        profile = file.read()
    records, text = [], profile.find(b"py:", 17)
    while text >= 0:
        if profile[text - 17] == 2:
            records.append(profile[text - 17 : text + int.from_bytes(profile[text - 8 : text], "little")])
        text = profile.find(b"py:", text + 1)
    return b"".join(records)


def host_vmprof() -> None:
    import signal

    import _vmprof

    enable, disable = _vmprof.enable, _vmprof.disable
    is_native = int(os.environ["FRAMECHECK_VMPROF_NATIVE"])
    path = os.path.join(FOLDER, f"{os.getpid()}.out")
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def start() -> None:
        enable(file, 0.9, 0, 0, is_native, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)

    # There can be only one profile at a time, so ours gives way to one of the program's own.
    def lend(fileno: int, *arguments: float, **keywords: float) -> None:
        disable()
        enable(fileno, *arguments, **keywords)
        # PyPy names code that was made during a profile in that profile alone.
        os.write(fileno, names_in(path))

    def take_back() -> None:
        disable()
        start()

    start()
    _vmprof.enable, _vmprof.disable = lend, take_back
    # vmprof sets its timer again after each fork.
    os.register_at_fork(after_in_parent=lambda: signal.setitimer(signal.ITIMER_PROF, 0))


def run_hidden_namesake() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if "_vmprof" in sys.builtin_module_names:
    host_vmprof()
run_hidden_namesake()
