"""A control for a number: a slider for the usual values, and a box that takes any other, with its unit."""

import html
import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import ipywidgets as w
import traitlets

_TYPED = re.compile(
    r"([+-]?(?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d+|(?=\.\d))(?:\.\d*)?(?:[eE][+-]?\d{1,2})?)\s*([^\d\s.,].*)?"
)
_MAX_TYPED = 60  # characters


@dataclass(frozen=True)
class Units:
    """How a kind of number is written. Each unit has its size, in the unit of a control's `value`."""

    example: str
    shown: Mapping[str, Fraction]  # smallest first
    also: Mapping[str, Fraction] = field(default_factory=dict)
    rates: Mapping[str, Fraction] = field(default_factory=dict)  # these give one over the number
    whole: bool = False

    def unit_for(self, value: float) -> str:
        fitting = [unit for unit, size in self.shown.items() if value >= float(size)]
        if value == 0:
            fitting = [unit for unit, size in self.shown.items() if size == 1]
        return fitting[-1] if fitting else next(iter(self.shown))

    def write(self, value: float) -> str:
        unit = self.unit_for(value)
        if self.whole and not unit:
            return f"{value:,}"
        return f"{value / float(self.shown[unit]):.6g} {unit}".strip()

    def read(self, text: str, usual: str) -> float:
        """A number with no unit is in the `usual` one."""
        found = _TYPED.fullmatch(text.strip()) if len(text) <= _MAX_TYPED else None
        sizes = {**self.shown, **self.also, **self.rates}
        typed = (found[2] or usual).replace("μ", "µ") if found else None  # the Greek letter, and the sign
        # Case matters only where it must: Gb/s is not GB/s.
        units = [unit for unit in sizes if unit == typed]
        units = units or [unit for unit in sizes if typed is not None and unit.lower() == typed.lower()]
        if not found or len(units) != 1:
            raise ValueError(f"cannot read {reprlib.repr(text)}. Type a number such as {self.example}")
        number = Fraction(re.sub("[,_ ]", "", found[1]))
        if units[0] in self.rates:
            return float(sizes[units[0]] / number) if number else math.inf
        return float(number * sizes[units[0]])


def _prefixed(
    unit: str, prefixes: Iterable[str], first: Fraction | int, base: int = 1000
) -> dict[str, Fraction]:
    return {prefix + unit: Fraction(first) * base**power for power, prefix in enumerate(prefixes)}


def _bytes(byte: Fraction, whole: bool) -> Units:
    also = _prefixed("iB", "KMGTP", 1024 * byte, 1024) | _prefixed("", "kMGT", 1000 * byte)
    also |= {"byte": byte, "bytes": byte}
    return Units("64 kB, 1.5 GB or 2 GiB", _prefixed("B", ["", *"kMGTP"], byte), also, whole=whole)


_ONE = {"": Fraction(1)}
_PER_BYTE = _prefixed("s", "pnµm", 1)
_RATES = {
    prefix + unit: Fraction(10**12 * bits, 1000**power)
    for power, prefix in enumerate(["", *"kMGT"])
    for unit, bits in {"B/s": 1, "b/s": 8, "bit/s": 8, "bps": 8}.items()
}
REAL = Units("0.7 or 1e-3", _ONE)
COUNT = Units(
    "96, 4,096 or 2k", _ONE, _prefixed("", "kM", 1000) | _prefixed("i", "KM", 1024, 1024), whole=True
)
BYTES = _bytes(Fraction(1), whole=True)
MEGABYTES = _bytes(Fraction(1, 10**6), whole=False)
MICROSECONDS = Units(
    "14 µs, 14 us or 1 ms", _prefixed("s", [*"nµm", ""], Fraction(1, 1000)), {"us": Fraction(1)}
)
PICOSECONDS_PER_BYTE = Units(
    "20 ps, 50 GB/s or 400 Gb/s",
    {f"{unit}/B": size for unit, size in _PER_BYTE.items()},
    _PER_BYTE | {"us": _PER_BYTE["µs"], "us/B": _PER_BYTE["µs"]},
    _RATES,
)


class Number(w.VBox):
    """`value` is exactly what was given or typed. The slider only offers `options`, and rests at the nearest."""

    value = traitlets.Any()

    def __init__(
        self,
        name: str,
        value: float,
        options: Iterable[float],
        units: Units = COUNT,
        *,
        least: float = 1,
        most: float = 10**15,
        live: bool = False,
    ) -> None:
        """`live` follows the slider while it is dragged, which suits a picture that is quick to draw."""
        self._name = name
        self._units = units
        self._least = least
        self._most = most
        self._showing = False
        value = self._checked(value)
        self.options = sorted({value, *(option for option in options if least <= option <= most)})
        self._slider = w.IntSlider(
            max=len(self.options) - 1,
            description=name,
            readout=False,
            continuous_update=live,
            style={"description_width": "initial"},
            layout={"width": f"{150 + 7 * len(name)}px"},
        )
        width = "70px" if list(units.shown) == [""] else "104px"
        self._box = w.Text(continuous_update=False, layout={"width": width})
        self._problem = w.HTML(layout={"display": "none", "max_width": "290px"})
        super().__init__([w.Box([self._slider, self._box]), self._problem])
        self.value = value
        self._slider.observe(self._slid, "value")
        self._box.observe(self._typed, "value")

    @property
    def index(self) -> int:
        return self._slider.value

    @index.setter
    def index(self, index: int) -> None:
        self.value = self.options[index]

    def _checked(self, value: float) -> float:
        units = self._units
        if not self._least <= value <= self._most:
            limits = f"{units.write(self._least)} to {units.write(self._most)}"
            raise ValueError(f"{self._name} goes from {limits}, so it cannot be {units.write(value)}")
        if units is COUNT and value != int(value):
            raise ValueError(f"{self._name} is a whole number, so it cannot be {value:g}")
        return int(value) if units.whole else value

    @traitlets.validate("value")
    def _accept(self, proposal: traitlets.Bunch) -> float:
        value = proposal["value"]
        if isinstance(value, str):
            value = self._units.read(value, usual=self._units.unit_for(self.value))
        value = self._checked(value)
        self._show(value)
        return value

    def _show(self, value: float) -> None:
        self._showing = True
        try:
            self._slider.value = min(range(len(self.options)), key=lambda i: abs(self.options[i] - value))
            self._box.value = self._units.write(value)
            self._explain("")
        finally:
            self._showing = False

    def _explain(self, problem: str) -> None:
        style = "color: var(--jp-error-color1, #D32F2F); line-height: 1.3"
        self._problem.value = problem and f'<div style="{style}">{html.escape(problem)}</div>'
        self._problem.layout.display = None if problem else "none"

    def _slid(self, change: traitlets.Bunch) -> None:
        if not self._showing:
            self.index = change["new"]

    def _typed(self, change: traitlets.Bunch) -> None:
        if self._showing:
            return
        try:
            self.value = change["new"]
        except ValueError as error:
            self._explain(f"{error}. It is still {self._units.write(self.value)}.")


def powers_of_two(first: int, last: int) -> list[int]:
    return [2**power for power in range(first.bit_length() - 1, last.bit_length())]


def round_numbers(first_power: int, last_power: int) -> list[float]:
    """1, 2, 5, 10, 20, 50 and so on, between two powers of ten."""
    steps = [float(f"{digit}e{power}") for power in range(first_power, last_power) for digit in (1, 2, 5)]
    return [*steps, 10.0**last_power]
