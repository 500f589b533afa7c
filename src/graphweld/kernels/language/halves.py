"""float16, which kernels hold as 16-bit integers."""

from llvmlite import ir

from graphweld.kernels.language.code import Code
from graphweld.kernels.language.values import F32, I16, I32, Term

# The two exponent biases differ by this, in a float32's bits.
_BIAS = (127 - 15) << 23
_INFINITY, _NAN, _SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x400


def _has_instructions(code: Code) -> bool:
    return code.machine.has("f16c") or code.machine.is_arm


def widen_half(code: Code, stored: Term) -> Term:
    if _has_instructions(code):
        halves = code.builder.bitcast(stored.raw, ir.VectorType(ir.HalfType(), stored.lanes))
        return Term(code.builder, code.builder.fpext(halves, ir.VectorType(F32, stored.lanes)))
    bits = stored.to(I32, unsigned=True)
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= _INFINITY).select(size.like(2 * _BIAS), _BIAS)
    magnitude = (size < _SMALLEST_NORMAL).select((size.to(F32) * 2.0**-24).reinterpret(I32), normal)
    return (magnitude | (bits >> 15 << 31)).reinterpret(F32)


def narrow_to_half(code: Code, value: Term) -> Term:
    """Rounds to the nearest, as NumPy does."""
    if _has_instructions(code):
        halves = code.builder.fptrunc(value.raw, ir.VectorType(ir.HalfType(), value.lanes))
        return Term(code.builder, code.builder.bitcast(halves, ir.VectorType(I16, value.lanes)))
    size = abs(value)
    bits = size.reinterpret(I32)
    normal = ((bits - _BIAS + 0xFFF + (bits >> 13 & 1)) >> 13).at_most(_INFINITY)
    # Adding one half leaves a small value's multiple of 2**-24 in the low bits.
    magnitude = (size < 2.0**-14).select((size + 0.5).reinterpret(I32) & 0x7FFF, normal)
    return (size.differs(size).select(_NAN, magnitude) | (value.reinterpret(I32) >> 16 & 0x8000)).to(I16)
