"""Reading a notebook, however it was saved."""

from dataclasses import dataclass
from pathlib import Path

MOST_BYTES = 100 << 20


@dataclass(frozen=True)
class Cell:
    number: int  # from 1, text cells included, as in JupyterLab's status bar
    source: str
    is_code: bool = True
    may_fail: bool = False  # the lesson breaks it on purpose


def read_cells(path: Path) -> list[Cell]:
    """Raises a `ValueError` whose message goes on from "the file"."""
    import nbformat  # not at the top: the other commands work without Jupyter

    try:
        if not path.is_file():  # a pipe could keep us waiting for ever
            raise ValueError("is missing, or is not a regular file")
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"is larger than {MOST_BYTES >> 20} MB: clear its outputs")
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    try:
        # Given bytes, json finds the encoding and skips a byte-order mark. This reader does not insist on
        # the schema, which many editors bend.
        notebook = nbformat.convert(nbformat.reader.reads(content), 4)
        return [
            Cell(
                number,
                cell.source.replace("\r\n", "\n"),
                is_code=cell.cell_type == "code",
                may_fail="raises-exception" in cell.get("metadata", {}).get("tags", ()),
            )
            for number, cell in enumerate(notebook.cells, 1)
        ]
    except Exception as error:  # nbformat raises whatever the damage leads to
        cause = error.__cause__ or error
        raise ValueError(f"is not a notebook, or is damaged ({cause}): save it again from Jupyter") from None
