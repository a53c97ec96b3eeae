"""Errors that point at the character of a spec that is wrong."""

_HELP = (
    "Write R (whole) or S with mesh axes (S0, S01) for each dimension, then +P with axes if a sum is owed."
)


def spec_error(text: str, position: int, problem: str) -> ValueError:
    return ValueError(f"bad spec: {problem}\n    {text}\n    {' ' * position}^")


def syntax_error(text: str, position: int) -> ValueError:
    """`text` is a good spec up to `position`."""
    good = text[:position]
    rest = text[position:]
    if rest.startswith(("S", "+P")) and "+P" not in good:
        problem = "a mesh axis must follow this"
    else:
        problem = f"{rest[0]!r} does not belong here"
    return spec_error(text, position, f"{problem}. {_HELP}")


def repeated_axis_error(text: str) -> ValueError:
    position = next(i for i, char in enumerate(text) if char.isdigit() and char in text[:i])
    return spec_error(text, position, f"mesh axis {text[position]} is used twice; each axis can do one job")
