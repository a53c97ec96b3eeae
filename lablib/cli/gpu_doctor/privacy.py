"""Keep the user's name, host and folders out of a report that will be pasted in public."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_PATH = re.compile(r"""(?<![\w/])/(?:[^\s/"':,;()]+/)*[^\s/"':,;()]+""")
_ADDRESS = re.compile(r"\b(?!127\.)\d{1,3}(?:\.\d{1,3}){3}\b")
_CARD_ID = re.compile(r"\b(GPU|MIG)-[0-9a-f-]{8,}")


def anonymous(text: str) -> str:
    # These first, because their names may hold spaces.
    folders = {os.path.expanduser("~"), tempfile.gettempdir(), sys.prefix, str(Path(__file__).parents[3])}
    for folder in sorted(folders - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w.-])", "/_", text)
    text = _PATH.sub(_without_folders, text)
    text = _ADDRESS.sub("<address>", text)
    text = _CARD_ID.sub(r"\1-<id>", text)
    for name, blank in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", blank, text)
    return text


def _without_folders(path: re.Match[str]) -> str:
    """A source file keeps its place in its package, and a library its name. Nothing else is of use to a reader."""
    in_package = re.search(r".*/(?:site-packages/|dist-packages/|(?=lablib/))(.+\.\w+)$", path[0])
    if in_package:
        return f".../{in_package[1]}"
    if re.fullmatch(r"/(dev|proc|sys)/.*", path[0]):
        return path[0]
    name = path[0].rpartition("/")[2]
    return f".../{name}" if re.search(r"\.(py|so|c|cc|cpp|cu|h|hpp)\b", name) else "<path>"


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: blank for name, blank in names.items() if name not in ("", "root", "localhost")}
