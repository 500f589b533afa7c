"""Transcendental functions of float32 vectors, within a few units in the last place.

The polynomials are minimax fits over the ranges noted, lowest power first.
"""

import math
from collections.abc import Sequence

from graphweld.kernels.language import F32, F64, I16, I32, Code, Term

# (2**x - 1) / x for |x| <= 0.5
_POWER_OF_TWO = (0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
# log2 of the normal distribution's upper tail, for 0 <= x <= 6
_TAIL = (
    -0.999999738, -1.15111937, -0.459085504, -0.0528812703, 0.0076289283, -5.68432156e-4, -1.10608431e-5, 3.76526127e-6,
)  # fmt: skip
_TAIL_END = 6.0
# f(x) / x in powers of x**2, for |x| up to 0.7, 0.55 and pi / 2
_ERF = (1.12837912, -0.376122094, 0.112768096, -0.0264662432, 0.00427135722)
_TANH = (1.0, -0.333328105, 0.133191323, -0.0526027981, 0.0163376892)
_SINE = (1.0, -0.16666658, 0.00833305103, -0.000198090728, 2.60521904e-06)

# Adding this and taking it off again rounds to an integer, which meanwhile sits in the low bits.
ROUNDER = 1.5 * 2**23
_LOG2_E = 1 / math.log(2)
# At this power of two `_scaled` multiplies by zero. An underflow would give the same, but is slow on Intel's CPUs.
_VANISHING = -254.0
_HEADROOM = 64
_SMALLEST_NORMAL = 2.0**-126


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def round_to_even(code: Code, x: Term) -> Term:
    if code.lanes > 4 or code.machine.is_arm:
        return x.intrinsic("rint")
    return (abs(x) < 2**23).select(((abs(x) + 2**23) - 2**23).intrinsic("copysign", x), x)


def _scaled(code: Code, fraction: Term, whole: Term) -> Term:
    """2 ** (whole + fraction), for |fraction| <= 0.5 and -254 <= whole <= 250."""
    near_one = polynomial(fraction, (1.0, *_POWER_OF_TWO))
    if code.machine.lanes == 16:
        all_lanes, current_rounding = code.integer(-1, I16), code.integer(4, I32)
        near_one = whole.equals(_VANISHING).select(0.0, near_one)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return code.intrinsic(name, near_one.type, near_one, whole, near_one, all_lanes, current_rounding)
    exponent = (whole + ROUNDER).reinterpret(I32) - whole.like(ROUNDER).reinterpret(I32)
    half = exponent >> 1  # two factors, since one exponent field cannot hold the range
    return near_one * ((half + 127) << 23).reinterpret(F32) * ((exponent - half + 127) << 23).reinterpret(F32)


def exp(code: Code, x: Term) -> Term:
    x = x.at_least(_VANISHING / _LOG2_E).at_most(90.0)
    whole = x.times_plus(_LOG2_E, ROUNDER) - ROUNDER
    if code.machine.has("fma") or code.machine.is_arm:  # the product is exact inside a fused multiply-add
        rounded = 1.44269502162933349609375
        return _scaled(code, x.times_plus(_LOG2_E - rounded, x.times_plus(rounded, -whole)), whole)
    short = 355 / 512
    return _scaled(code, (x - whole * short - whole * (math.log(2) - short)) * _LOG2_E, whole)


def exp_of_negative(code: Code, x: Term) -> Term:
    """A faster `exp` for a softmax, where only errors relative to 1 matter."""
    least = _VANISHING if code.machine.lanes == 16 else -127.0 - _HEADROOM
    return _small_power_of_two(code, (x * _LOG2_E).at_least(least))


def flushed_exp_of_negative(code: Code, x: Term) -> Term:
    """Faster still, where denormal results may count as zero."""
    if code.machine.lanes == 16:
        return exp_of_negative(code, x)
    x = (x * _LOG2_E).at_least(-127.0)
    shifted = x + (ROUNDER + 127)  # its low bits are the result's exponent field
    power = (shifted.reinterpret(I32) << 23).reinterpret(F32)
    return polynomial(x - (shifted - (ROUNDER + 127)), (1.0, *_POWER_OF_TWO)) * power


def _small_power_of_two(code: Code, x: Term) -> Term:
    """For -191 <= x <= 63, one exponent field is enough if the polynomial takes a fixed part of the exponent."""
    if code.machine.lanes == 16:
        return _power_of_two(code, x)
    bias = ROUNDER + 127 + _HEADROOM
    shifted, coefficients = x + bias, [coefficient * 2.0**-_HEADROOM for coefficient in (1.0, *_POWER_OF_TWO)]
    return polynomial(x - (shifted - bias), coefficients) * (shifted.reinterpret(I32) << 23).reinterpret(F32)


def _power_of_two(code: Code, x: Term) -> Term:
    whole = round_to_even(code, x) if code.lanes > 4 else (x + ROUNDER) - ROUNDER
    return _scaled(code, x - whole, whole)


def exp_minus_one(code: Code, x: Term) -> Term:
    series = x * polynomial(x, [1 / math.factorial(power) for power in range(1, 7)])
    return (abs(x) < 0.25).select(series, exp(code, x) - 1.0)


def log(code: Code, x: Term) -> Term:
    is_denormal = x < _SMALLEST_NORMAL  # its bits then count units of 2**-149
    bits = is_denormal.select(x.reinterpret(I32).to(F32), x).reinterpret(I32)
    exponent = (bits - x.like(math.sqrt(0.5)).reinterpret(I32)) >> 23
    mantissa = (bits - (exponent << 23)).reinterpret(F32)
    exponent = is_denormal.select(exponent - 149, exponent)
    result = exponent.to(F32).times_plus(math.log(2), _log_of_ratio((mantissa - 1.0) / (mantissa + 1.0)))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _log_of_ratio(s: Term) -> Term:
    """log((1 + s) / (1 - s)) for |s| <= 1 / 3."""
    return s * polynomial(s * s, [2 / power for power in range(1, 14, 2)])


def softplus(code: Code, x: Term) -> Term:
    small = exp(code, -abs(x))
    return x.at_least(0.0) + _log_of_ratio(small / (small + 2.0))


def sigmoid(code: Code, x: Term) -> Term:
    small = exp(code, -abs(x))
    return (x < 0.0).select(small, 1.0) / (1.0 + small)


def tanh(code: Code, x: Term) -> Term:
    far = (1.0 - 2.0 / (exp(code, abs(x) * 2.0) + 1.0)).intrinsic("copysign", x)
    return (abs(x) < 0.55).select(x * polynomial(x * x, _TANH), far)


def _upper_tail(code: Code, distance: Term) -> Term:
    """Of the normal distribution, up to `_TAIL_END`."""
    return _small_power_of_two(code, polynomial(distance, _TAIL))


def erf(code: Code, x: Term) -> Term:
    tail = _upper_tail(code, (abs(x) * math.sqrt(2)).at_most(_TAIL_END))
    return (abs(x) < 0.7).select(x * polynomial(x * x, _ERF), tail.times_plus(-2.0, 1.0).intrinsic("copysign", x))


def gelu(code: Code, x: Term) -> Term:
    distance = abs(x).at_most(_TAIL_END)
    return (-distance).times_plus(_upper_tail(code, distance), x.at_least(0.0))


def gelu_by_tanh(code: Code, x: Term) -> Term:
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    exponent = x * (x * x).times_plus(0.044715 * slope, slope)
    return x / (1.0 + _power_of_two(code, exponent.at_least(-160.0).at_most(160.0)))


def sine(code: Code, x: Term, cosine: bool = False) -> Term:
    result = code.variable(x)
    for huge in code.either((abs(x) > 1e6).any()):
        if huge:  # float64 no longer finds the phase, so the C library does it lane by lane
            result.set(x.intrinsic("cos" if cosine else "sin"))
            continue
        turns = x.to(F64).times_plus(1 / math.pi, 0.5 if cosine else 0.0)
        shifted = turns + 1.5 * 2**52
        angle = ((turns - (shifted - 1.5 * 2**52)) * math.pi).to(F32)
        sign = shifted.reinterpret(I32).shuffle(range(0, 2 * code.lanes, 2)) << 31
        result.set(((angle * polynomial(angle * angle, _SINE)).reinterpret(I32) ^ sign).reinterpret(F32))
    return result.get()
