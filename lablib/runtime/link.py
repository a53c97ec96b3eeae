"""Messages between a cluster's owner and a rank. A receiver that cannot hold one lets it pass, and stays in step."""

import io
from multiprocessing.connection import Connection
from typing import Any

from . import host

_SMALL = 1 << 20  # bytes, which are not worth asking the system about
_COPIES = 2  # the bytes as they arrive, and the value that is made from them


class TooLarge(ValueError):
    """Stands for a value that its receiver had no memory for."""

    def __init__(self, nbytes: int) -> None:
        super().__init__(
            f"there is no memory for a value of {nbytes / 1e6:,.0f} MB, which needs twice that while it arrives"
        )


def send(link: Connection, message: object, value: bytes = b"") -> None:
    """`message` is small. `value` follows it as it is, so that neither end needs another copy."""
    link.send((message, len(value)))
    if value:
        with open(link.fileno(), "wb", closefd=False) as stream:
            stream.write(value)


def receive(link: Connection) -> tuple[Any, bytes | TooLarge]:
    message, nbytes = link.recv()
    if not nbytes:
        return message, b""
    with open(link.fileno(), "rb", buffering=0, closefd=False) as stream:
        buffer = _reserve(nbytes)
        if buffer is None:
            _skip(stream, nbytes)
            return message, TooLarge(nbytes)
        with buffer.getbuffer() as view:
            _fill(stream, view)
        return message, buffer.getvalue()


def _reserve(nbytes: int) -> io.BytesIO | None:
    # Ask first: Linux grants memory that it does not have, and then kills the process that uses it.
    if nbytes > _SMALL and _COPIES * nbytes > host.free_memory():
        return None
    buffer = io.BytesIO()
    buffer.seek(nbytes - 1)
    try:
        buffer.write(b"\0")
    except MemoryError:
        return None
    return buffer


def _skip(stream: io.FileIO, nbytes: int) -> None:
    scratch = memoryview(bytearray(1 << 16))
    for left in range(nbytes, 0, -len(scratch)):
        _fill(stream, scratch[:left])


def _fill(stream: io.FileIO, view: memoryview) -> None:
    done = 0
    while done < len(view):
        count = stream.readinto(view[done:])
        if not count:
            raise EOFError
        done += count
