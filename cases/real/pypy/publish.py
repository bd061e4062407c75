"""Runs a workload under PyPy so that it publishes its own call path.

    framecheck trace --from a64l --stops 200000 -- pypy3 publish.py WORKLOAD.py [PROFILE]

PROFILE is a file in which to keep the vmprof profile that names the functions.

The workload defines `run()`, which is called again and again. It may also define:

- `WARM_UP`, the number of calls ahead of the trace;
- `PUBLISH`, the names of library modules whose functions are to be published too;
- `background()`, which another thread then runs. It is not published, and must call nothing that is.

Each function is rewritten to store a mark in raw memory when it starts, ahead of each
statement, and when it leaves. The JIT keeps such stores in order, and inlines as before.
A lambda, a comprehension, a coroutine, and a generator that yields from within an
expression make no marks, and are not judged. If the workload imports `greenlet`, each
switch is marked too.
"""

from __future__ import annotations

import ast
import importlib.util
import itertools
import os
import struct
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import _cffi_backend
import _vmprof
import pypyjit

RUNNING, ENTERED, LEAVING, SWITCH, RESUMED = range(5)
MARK, FUNCTIONS, BODIES = 2, 3, 5
DEPTH_SHIFT, NUMBER_SHIFT, SITE_SHIFT = 48, 24, 2
MOST_BODIES, MOST_TICKETS = 1 << 16, 1 << 24
VMPROF_NAME, LONGEST_NAME = 2, 110
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

WORDS = _cffi_backend.new_pointer_type(_cffi_backend.new_primitive_type("int64_t"))


def words(count: int) -> Any:
    return _cffi_backend.newp(_cffi_backend.new_array_type(WORDS, count))


def address(array: Any) -> int:
    return int(_cffi_backend.cast(_cffi_backend.new_primitive_type("intptr_t"), array))


mailbox = words(7)
bodies = words(2 * MOST_BODIES)
# Each published function as vmprof names it, by its number, and whether it is a generator.
names: list[tuple[str, bool]] = []


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, SCOPES):
            yield from own_nodes(child)


def is_plain_yield(node: ast.AST) -> bool:
    return isinstance(node, (ast.Expr, ast.Assign)) and isinstance(node.value, ast.Yield)


class Marker:
    """Rewrites one function."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.sites = 0

    def mark(self, kind: int) -> list[ast.stmt]:
        self.sites += 1
        low = self.number << NUMBER_SHIFT | self.sites << SITE_SHIFT | kind
        if kind == LEAVING:
            low -= 1 << DEPTH_SHIFT
        source = f"__mailbox__[{MARK}] = __depth__ + {low}"
        if kind == ENTERED:
            source = f"__depth__ = (__mailbox__[{MARK}] >> {DEPTH_SHIFT}) + 1 << {DEPTH_SHIFT}; {source}"
        return ast.parse(source).body

    def function(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [*self.mark(ENTERED), ast.Try(self.block(body), [], [], self.mark(LEAVING))]

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        marked = [each for statement in body for each in self.statement(statement)]
        return marked + self.mark(RUNNING)

    def statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, (ast.Global, ast.Nonlocal, *SCOPES)):
            return [node]  # type: ignore[list-item]
        if is_plain_yield(node):
            return self.mark(RUNNING) + self.suspension(node)
        for part in [node, *getattr(node, "handlers", [])]:
            for field in ("body", "orelse", "finalbody"):
                if getattr(part, field, None):
                    setattr(part, field, self.block(getattr(part, field)))
        return [*self.mark(RUNNING), node]

    def suspension(self, node: Any) -> list[ast.stmt]:
        """A generator leaves at a `yield`, and may be resumed at another depth."""
        held = ast.Assign([ast.Name("__yielded__", ast.Store())], node.value.value or ast.Constant(None))
        node.value.value = ast.Name("__yielded__", ast.Load())
        return [held, *self.mark(LEAVING), ast.Try([node], [], [], self.mark(ENTERED))]


def is_published(function: ast.FunctionDef) -> bool:
    nodes = list(own_nodes(function))
    yields = sum(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in nodes)
    return function.name != "background" and yields == sum(map(is_plain_yield, nodes))


def load(name: str, path: str) -> types.ModuleType:
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    # A profile shortens a long path, and would not tell this module from one loaded before.
    label = f"<published {len(names)}>"
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        if is_published(function):
            # A function is known by the line of its first decorator.
            line = min([function.lineno] + [each.lineno for each in function.decorator_list])
            function.body = Marker(len(names)).function(function.body)
            short = (
                function.name
                if len(function.name) <= LONGEST_NAME
                else function.name[: LONGEST_NAME - 3] + "..."
            )
            yields = any(map(is_plain_yield, own_nodes(function)))
            names.append((f"py:{short}:{line}:{label}", yields))
    module = sys.modules[name] = types.ModuleType(name)
    module.__dict__.update(__file__=path, __mailbox__=mailbox, __package__=name.rpartition(".")[0])
    exec(compile(ast.fix_missing_locations(tree), label, "exec"), module.__dict__)  # noqa: S102
    return module


def load_libraries(workload: str) -> None:
    """Reads `PUBLISH` ahead of the workload's own imports."""
    with open(workload, "rb") as file:
        statements = ast.parse(file.read(), workload).body
    for node in statements:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "PUBLISH":
            for name in ast.literal_eval(node.value):
                sys.modules.pop(name, None)
                spec = importlib.util.find_spec(name)
                if spec is None or spec.origin is None:
                    sys.exit(f"{workload}: there is no module {name}")
                load(name, spec.origin)


def marking(switch: Callable[..., Any], tickets: Iterator[int]) -> Callable[..., Any]:
    """The first mark has the depth 0, which is where a new greenlet starts."""

    def marked(*arguments: Any, **keywords: Any) -> Any:
        depth = mailbox[MARK] >> DEPTH_SHIFT << DEPTH_SHIFT
        mailbox[MARK] = mark = next(tickets) % MOST_TICKETS << NUMBER_SHIFT | SWITCH
        try:
            return switch(*arguments, **keywords)
        finally:
            mailbox[MARK] = depth | mark | RESUMED

    return marked


def mark_switches(greenlet: Any) -> None:
    tickets = itertools.count()
    greenlet.switch, greenlet.throw = marking(greenlet.switch, tickets), marking(greenlet.throw, tickets)


def may_overflow(workload: str) -> bool:
    with open(workload, "rb") as file:
        nodes = ast.walk(ast.parse(file.read(), workload))
    return any(isinstance(node, ast.Name) and node.id == "RecursionError" for node in nodes)


def function_ids(path: str | None, overflows: bool) -> list[int]:
    """PyPy tells the id of a code object only in a profile. One that is gone gets 0.

    It is 1 higher if a call may end ahead of its first mark, as a generator's does that is closed
    at once, and any that finds the stack full.
    """
    with open(path, "w+b") if path else tempfile.TemporaryFile() as file:
        _vmprof.enable(os.dup(file.fileno()), 0.9, 0, 0, 0, 0)
        _vmprof.disable()
        file.seek(0)
        profile = file.read()
    ids = []
    for text, yields in names:
        name = text.encode()
        at = profile.find(struct.pack("<q", len(name)) + name)
        is_named = at > 0 and profile[at - 9] == VMPROF_NAME
        ids.append(struct.unpack_from("<q", profile, at - 8)[0] | (yields or overflows) if is_named else 0)
    return ids


def note_body(compiled: Any) -> None:
    count = mailbox[BODIES]
    bodies[2 * count] = compiled.asmaddr
    bodies[2 * count + 1] = compiled.asmaddr + compiled.asmlen
    mailbox[BODIES] = count + 1


def drive(workload: types.ModuleType, ids: list[int]) -> None:
    table = words(len(ids))
    table[0 : len(ids)] = ids
    mailbox[0], mailbox[1] = struct.unpack("<2q", b"framecheck path\0")
    mailbox[FUNCTIONS], mailbox[FUNCTIONS + 1] = len(ids), address(table)
    # The trace starts in this harmless function of the C library, which PyPy never calls.
    signature = _cffi_backend.new_function_type((WORDS,), _cffi_backend.new_primitive_type("long"))
    start = _cffi_backend.load_library(None).load_function(signature, "a64l")
    for _ in range(getattr(workload, "WARM_UP", 300)):
        workload.run()
    start(mailbox)
    while True:
        workload.run()


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit("usage: pypy3 publish.py WORKLOAD.py [PROFILE]")
    mailbox[BODIES + 1] = address(bodies)
    pypyjit.set_compile_hook(note_body, False)
    load_libraries(sys.argv[1])
    workload = load("workload", sys.argv[1])
    if "greenlet" in sys.modules:
        mark_switches(sys.modules["greenlet"].greenlet)
    ids = function_ids(sys.argv[2] if len(sys.argv) == 3 else None, may_overflow(sys.argv[1]))
    if hasattr(workload, "background"):
        threading.Thread(target=drive, args=(workload, ids)).start()
        workload.background()
    else:
        drive(workload, ids)


if __name__ == "__main__":
    main()
