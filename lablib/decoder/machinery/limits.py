"""How much one call may ask for. Past these it would run for hours, or run out of memory while it is checked."""

from collections.abc import Sequence

from ..config import Config
from ..request import Need

MOST_ROWS = 100_000  # prompts, and beams of all prompts
MOST_TOKENS = 4_000_000  # in all prompts together
MOST_MICROBATCHES = 256  # each has buffers of its own
_UNSTATED_CONTEXT = 65_536


def context_of(config: Config) -> int:
    """The most tokens in a row."""
    return config.context or _UNSTATED_CONTEXT


def check_length(what: str, length: int, new: int, most: int | None, limit: str = "the context") -> None:
    if most is not None and length + new > most:
        more = f" and {new} new ones" if new else ""
        advice = " or ask for fewer" if new else ""
        raise ValueError(f"{what} has {length} tokens{more}, beyond {limit} of {most}: shorten it{advice}")


def check_tokens(what: str, tokens: int) -> None:
    if tokens > MOST_TOKENS:
        raise ValueError(f"there are more than {MOST_TOKENS:,} tokens in {what}: give fewer at a time")


def check_rows(needs: Sequence[Need]) -> None:
    rows = sum(need.beams for need in needs)
    if rows > MOST_ROWS:
        raise ValueError(
            f"{len(needs):,} prompts have {rows:,} beams in all, and a batch holds {MOST_ROWS:,}: "
            "use fewer prompts at a time, or fewer beams"
        )


def check_microbatches(microbatches: object) -> None:
    if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
        raise ValueError(f"microbatches is a whole number from 1 up, or None; got {microbatches!r}")
