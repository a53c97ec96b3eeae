"""exp and the activations on whole vectors, with no branch and no library call."""

from .simd import Vector, inline, maximum, minimum, shifted_to_exponent, splat

_ROUNDER = 1.5 * 2**23 + 127  # add this to a float32, and its last bits are the nearest whole number plus 127


@inline
def exp(x: Vector) -> Vector:
    """e ** x = 2 ** n * e ** r, with r so small that a short Taylor series is as good as float32 gets."""
    x = minimum(maximum(x, -88), 88)
    rounded = x * 1.442695041 + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * 0.693359375 + n * 2.12194440e-4  # ln 2 in two pieces, so that the first product is exact
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return shifted_to_exponent(rounded) * (1 + r * (1 + r * (0.5 + r * (1 / 6 + r * series))))


@inline
def gelu(x: Vector) -> Vector:
    """x times the normal distribution's CDF. erfc is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7."""
    size = maximum(x, 0 - x)
    t = splat(1) / (1 + 0.3275911 * 0.7071067812 * size)
    series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    return maximum(x, 0) - size * (0.5 * t * series * exp(-0.5 * x * x))


@inline
def activate(x: Vector, code: int) -> Vector:
    """`code` is from `reference.ACTIVATION_CODES`."""
    if code == 1:
        return gelu(x)
    if code == 2:  # GELU's tanh form
        return x / (1 + exp(-1.5957691216 * (x + 0.044715 * x * x * x)))
    if code == 3:  # ReLU
        return maximum(x, 0)
    return x / (1 + exp(0 - x)) if code == 4 else x  # SiLU, or none
