"""How the entries of a policy's table print."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, repr=False)
class PrintsBriefly:
    """A dataclass that prints only the fields that differ from their defaults."""

    def __repr__(self) -> str:
        given = []
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                given.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(given)})"
