"""A plug-in that follows frame pointers on x86_64.

framecheck run --unwinder 'exec:python3 plug-ins/frame_pointer.py'
"""

from __future__ import annotations

import struct
import sys

HELLO, MEMORY, FORGET, STOP, CLAIMS, ANSWER, READ = 1, 5, 6, 7, 101, 102, 103
X86_64, EVERY_INSTRUCTION, CALLER_SP = 1, 1, 2
PAGE, RBP, RSP = 4096, 6, 7

pages: dict[int, bytearray] = {}


def send(kind: int, words: list[int], text: bytes = b"") -> None:
    body = struct.pack(f"<{len(words)}Q", *words) + text
    sys.stdout.buffer.write(struct.pack("<II", kind, len(body)) + body)
    sys.stdout.buffer.flush()


def receive() -> tuple[int, bytes]:
    header = sys.stdin.buffer.read(8)
    if not header:
        sys.exit()
    kind, length = struct.unpack("<II", header)
    body = sys.stdin.buffer.read(length)
    if kind == MEMORY:
        page, offset = divmod(int.from_bytes(body[:8], "little"), PAGE)
        pages.setdefault(page, bytearray(PAGE))[offset : offset + length - 8] = body[8:]
    return kind, body


def read(address: int, size: int, may_read: bool) -> bytes:
    """Raises KeyError if the memory is unreadable."""
    page, offset = divmod(address, PAGE)
    if may_read and page not in pages:
        send(READ, [address])
        while receive()[0] == MEMORY:
            pass
    part = bytes(pages[page][offset : offset + size])
    return part if len(part) == size else part + read(address + len(part), size - len(part), may_read)


def answer(stop: bytes) -> None:
    number, may_read, pc, _status, *registers = struct.unpack_from("<36Q", stop)
    fp, frames = registers[RBP], [pc, registers[RSP]]
    try:
        while fp >= frames[-1]:
            older, return_address = struct.unpack("<2Q", read(fp, 16, may_read))
            frames += [return_address, fp + 16]
            fp = older
    except KeyError:
        pass
    reason = b"the frame pointer leads out of the stack" if fp else b""
    send(ANSWER, [number, bool(reason), len(frames) // 2, 0, *frames], reason)


while True:
    kind, body = receive()
    if kind == HELLO:
        send(CLAIMS, [1, X86_64, EVERY_INSTRUCTION | CALLER_SP], b"python-example")
    elif kind == FORGET:
        pages.clear()
    elif kind == STOP:
        answer(body)
