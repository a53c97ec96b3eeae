"""Text to ids and back."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

from ...checkpoints.hub import Wanted, local_folder

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
_PIECE = 1 << 16  # characters


class Tokenizer:
    """A checkpoint's own tokenizer. It adds no start token and never pads."""

    def __init__(self, name_or_folder: str | Path) -> None:
        import tokenizers

        folder = local_folder(name_or_folder, Wanted(TOKENIZER_FILES, has_tokenizer))
        if not has_tokenizer(folder):
            raise ValueError(f"{name_or_folder} has no tokenizer.json and no vocab.json")
        path = folder / "tokenizer.json"
        try:
            if path.exists():  # which saves importing transformers
                self._backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            else:
                from transformers import GPTNeoXTokenizer

                self._backend = GPTNeoXTokenizer.from_pretrained(folder).backend_tokenizer
        except Exception as error:  # tokenizers raises nothing narrower
            raise ValueError(f"the tokenizer in {folder} is damaged ({error}). Download it again.") from None
        self._backend.no_padding()
        self._backend.no_truncation()

    def encode(self, text: str) -> list[int]:
        try:
            return self._backend.encode(text, add_special_tokens=False).ids
        except TypeError:
            raise ValueError(
                f"{reprlib.repr(text)} is not valid Unicode: was it read with the wrong encoding?"
            ) from None

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Has `text` far more than so many tokens? Encoding all of a long one takes a hundred times its size.

        So count piece by piece, and stop early. A cut adds a few tokens, which the factor of two allows for.
        """
        if len(text) <= _PIECE:
            return False
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self.encode(text[start : start + _PIECE]))
            if count > 2 * tokens:
                return True
        return False

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """By default special tokens, such as the end token, give no text."""
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)


def tokenizer_for(checkpoint: Path, named: str | Path | None) -> Tokenizer | None:
    """The one that was named, or else the checkpoint's own if it has one."""
    if named:
        return Tokenizer(named)
    if has_tokenizer(checkpoint):
        return Tokenizer(checkpoint)
    return None


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "vocab.json").exists()
