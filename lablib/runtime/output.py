"""What ranks print and display: kept within bounds, folded, labelled and shown in rank order."""

import pickle
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from ..transport.world import name_ranks
from .notebook import in_notebook

HEAD, TAIL = 20_000, 2_000  # characters kept from the start and the end of a rank's text
MAX_DISPLAYS = 20  # figures and the like, per rank
MAX_RICH = 8_000_000  # bytes of one display's pictures, HTML and the like
Item = tuple[str, Any]  # ("stdout" or "stderr", text), or ("display" or "result", (data, metadata))


def cut(text: str, tail: int = TAIL) -> str:
    left_out = len(text) - HEAD - tail
    if left_out <= 0:
        return text
    return f"{text[:HEAD]}\n... {left_out:,} characters left out ...\n{text[-tail:]}"


def bounded(data: dict[str, Any], metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A display within the limits. Half a picture or half a page of HTML is of no use, so those go whole."""
    text = {"text/plain": cut(str(data["text/plain"]))} if "text/plain" in data else {}
    nbytes = len(pickle.dumps((data | text, metadata)))
    if nbytes <= MAX_RICH:
        return data | text, metadata
    notice = f"... a display of {nbytes / 1e6:,.0f} MB left out: show less, or write it to a file ..."
    return {"text/plain": "\n".join([*text.values(), notice])}, {}


class Output:
    """One rank's output since it was last shown."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._items: list[Item] = []
        self._native = self._tail = ""
        self.notice = ""  # the latest. A notebook shows it only while the job runs
        self._size = self._displays = self._overflow = 0

    def add(self, kind: str, content: Any) -> None:
        with self._lock:
            if kind == "notice":
                if in_notebook():
                    self.notice = content
                    return
                kind = "stderr"
            if kind in ("display", "result"):
                self._displays += kind == "display"
                if self._displays <= MAX_DISPLAYS or kind == "result":
                    self._items.append((kind, content))
                return
            if kind == "native":  # it comes by another route, so its place among the prints is unknown
                before = self._native
                self._native = self._keep(self._native, content)
                self._size += len(self._native) - len(before)
                return
            before = self._items.pop()[1] if self._items and self._items[-1][0] == kind else ""
            text = self._keep(before, content)
            if text:
                self._items.append((kind, text))
            self._size += len(text) - len(before)

    def _keep(self, before: str, text: str) -> str:
        room = 0 if self._overflow else HEAD - self._size
        if len(text) > room:
            self._overflow += len(text) - room
            self._tail = (self._tail + text[room:])[-TAIL:]
        return _overwrite(before + text[:room])

    def peek(self) -> list[Item]:
        with self._lock:
            return self._snapshot()

    def take(self) -> list[Item]:
        with self._lock:
            items = self._snapshot()
            self._clear()
            return items

    def _snapshot(self) -> list[Item]:
        items = [item for item in self._items if item[0] != "result"]
        if self._native:
            items.append(("stderr", self._native))
        if self._overflow > TAIL:
            notice = f"... {self._overflow - TAIL:,} characters left out: print less, or write to a file ..."
            items.append(("stdout", f"{notice}\n{_overwrite(self._tail)}"))
        elif self._overflow:
            items.append(("stdout", _overwrite(self._tail)))
        if self._displays > MAX_DISPLAYS:
            items.append(("stdout", f"... {self._displays - MAX_DISPLAYS:,} more displays left out ..."))
        return items + [item for item in self._items if item[0] == "result"]


def _overwrite(text: str) -> str:
    """As on a terminal, a carriage return starts the line again: a progress bar keeps its last state."""
    if "\r" not in text:
        return text
    *lines, last = text.replace("\r\n", "\n").split("\n")
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
    return "\n".join([*lines, last.rstrip("\r").rpartition("\r")[2] + "\r" * last.endswith("\r")])


def fold(by_rank: Mapping[int, Any]) -> list[tuple[list[int], Any]]:
    """Ranks with equal values, grouped, in the order of each group's first rank."""
    groups: list[tuple[list[int], Any]] = []
    for rank, value in sorted(by_rank.items()):
        group = next((ranks for ranks, other in groups if other == value), None)
        if group:
            group.append(rank)
        else:
            groups.append(([rank], value))
    return groups


def _labelled(ranks: Iterable[int], text: str) -> str:
    label = f"[{name_ranks(ranks)}]"
    return "".join(f"{label} {line}".rstrip() + "\n" for line in text.removesuffix("\n").split("\n"))


def show(outputs: Mapping[int, Output]) -> None:
    """What the ranks printed, then their last expressions. Each part is folded on its own."""
    items = {rank: output.take() for rank, output in outputs.items()}
    for last in False, True:
        part = {rank: [i for i in own if (i[0] == "result") == last] for rank, own in items.items()}
        for ranks, group in fold(part):
            for kind, content in group:
                _show_item(ranks, kind, content)


def _show_item(ranks: list[int], kind: str, content: Any) -> None:
    stream = sys.stderr if kind == "stderr" else sys.stdout
    if isinstance(content, str):
        print(_labelled(ranks, content), end="", file=stream, flush=True)
    elif set(content[0]) == {"text/plain"} or not in_notebook():
        print(_labelled(ranks, content[0].get("text/plain", "")), end="", flush=True)
    else:
        from IPython.display import display

        print(f"[{name_ranks(ranks)}]", flush=True)
        display(content[0], metadata=content[1], raw=True)


class PassingDisplay:
    """It is born empty, updated in place and emptied at the end, so saved outputs do not depend on timing."""

    def __init__(self) -> None:
        self._handle = None

    def update(self, text: str) -> None:
        from IPython.display import display

        self._handle = self._handle or display({}, raw=True, display_id=True)
        if self._handle:
            self._handle.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self._handle:
            self._handle.update({}, raw=True)


class Progress:
    """Signs of life from a long job. A terminal gets the text so far, every few seconds."""

    def __init__(self, outputs: Mapping[int, Output]) -> None:
        self._outputs = outputs
        self._notebook = in_notebook()
        self._display = PassingDisplay()
        self._started = time.monotonic()
        self._due = self._started + (1 if self._notebook else 5)

    def update(self, doing: Mapping[int, str]) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (0.5 if self._notebook else 5)
        if not self._notebook:
            show(self._outputs)
            return
        text = f"Running for {now - self._started:.0f} s\n"
        text += "".join(_labelled(ranks, line) for ranks, line in fold(doing))
        printed = {rank: _last_lines(output) for rank, output in self._outputs.items()}
        recent = "".join(_labelled(ranks, lines) for ranks, lines in fold(printed) if lines)
        if recent:
            text += f"\n{recent}"
        self._display.update(text.rstrip())

    def finish(self) -> None:
        self._display.clear()
        show(self._outputs)


def _last_lines(output: Output) -> str:
    text = "".join(content for _, content in output.peek() if isinstance(content, str))
    lines = [*output.notice.splitlines(), *text.splitlines()[-5:]]
    return "\n".join(line[:200] for line in lines)
