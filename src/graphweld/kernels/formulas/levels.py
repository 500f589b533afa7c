"""QuantizeLinear's division and rounding, in few instructions and to the same level on every tie."""

import numpy as np

from graphweld.kernels.language import F32, I8, I32, Code, Term
from graphweld.kernels.language.maths import ROUNDER

_TIES = np.arange(256) + 0.5


def split_reciprocal(scale: float) -> tuple[float, float] | None:
    """`1 / scale` as the sum of two positive float32, if `quotient` then rounds as a division does for every input."""
    if not 1e-20 < scale < 1e20:
        return None
    high = np.float32(1 / scale)
    high = high if float(high) * scale <= 1 else np.nextafter(high, np.float32(0))
    # Never zero, which would turn an infinity into a NaN.
    low = np.float32(max(1 / scale - float(high), 2.0**-50 / scale))
    # Both ways are monotonic, so they can only differ next to a tie.
    near = ((_TIES * scale).astype(np.float32).view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None]).view(
        np.float32
    )
    fused = (near.astype(np.float64) * high + near * low).astype(np.float32)
    return (float(high), float(low)) if np.array_equal(np.rint(fused), np.rint(near / np.float32(scale))) else None


def quotient(code: Code, x: Term, scale: Term, high: Term, low: Term) -> Term:
    """A division takes ten times as long, but is needed where there is no fused multiply-add."""
    return x.times_plus(high, x * low) if code.machine.has("fma") or code.machine.is_arm else x / scale


def level(code: Code, x: Term, zero_point: Term, least: int, most: int) -> Term:
    """Round, add the zero point and saturate. NaN becomes `least`. LLVM drops the last conversion before a store."""
    floor = least - zero_point
    rounded = ((x > floor).select(x, floor).at_most(most - zero_point) + ROUNDER).reinterpret(I32)
    return (rounded + zero_point.to(I32)).to(I8).to(I32, unsigned=least == 0).to(F32)
