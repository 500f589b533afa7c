"""Typed addresses. No access needs alignment."""

from typing import Any

from llvmlite import ir

from graphweld.kernels.language.values import BOOL, I8, I32, I64, Term, bits_of, call_intrinsic

ADDRESS = ir.PointerType()
_CACHE_LEVELS = {1: 3, 2: 2}


class Vector(tuple[Term, Term | None]):
    """An offset and a mask, as `code.vectors` gives them. It indexes a pointer as a number does, a vector at a time."""

    lanes: int

    def __new__(cls, offset: Term, mask: Term | None, lanes: int) -> "Vector":
        vector = super().__new__(cls, (offset, mask))
        vector.lanes = lanes
        return vector


class Pointer:
    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, element: ir.Type) -> None:
        self.builder, self.raw, self.element = builder, raw, element

    @classmethod
    def at(cls, address: Term, element: ir.Type = I8) -> "Pointer":
        return cls(address.builder, address.builder.inttoptr(address.raw, ADDRESS), element)

    @property
    def address(self) -> Term:
        return Term(self.builder, self.builder.ptrtoint(self.raw, I64))

    @property
    def is_given(self) -> Term:
        """False for an argument that was None."""
        return self.address.differs(0)

    def of(self, element: ir.Type) -> "Pointer":
        return Pointer(self.builder, self.raw, element)

    def __add__(self, elements: Term | int) -> "Pointer":
        return self._moved(elements, self.element)

    def plus_bytes(self, count: Term | int) -> "Pointer":
        return self._moved(count, I8)

    def _moved(self, count: Term | int, unit: ir.Type) -> "Pointer":
        offset = count.raw if isinstance(count, Term) else I64(count)
        return Pointer(self.builder, self.builder.gep(self.raw, [offset], source_etype=unit), self.element)

    def __getitem__(self, index: Term | int | Vector) -> Term:
        if isinstance(index, Vector):
            return (self + index[0]).load(index.lanes, index[1])
        return Term(self.builder, self.builder.load((self + index).raw, align=1, typ=self.element))

    def __setitem__(self, index: Term | int | Vector, value: Any) -> None:
        if isinstance(index, Vector):
            scalar = value if isinstance(value, Term) else Term(self.builder, ir.Constant(self.element, value))
            return (self + index[0]).store(scalar.splat(index.lanes), index[1])
        raw = value.raw if isinstance(value, Term) else ir.Constant(self.element, value)
        self.builder.store(raw, (self + index).raw, align=1)

    def load(self, lanes: int, mask: Term | None = None) -> Term:
        """Lanes outside the mask are zero, and their memory is not touched."""
        vector = ir.VectorType(self.element, lanes)
        if mask is None:
            return Term(self.builder, self.builder.load(self.raw, align=1, typ=vector))
        zeros = Term(self.builder, ir.Constant(vector, None))
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        return call_intrinsic(self.builder, name, vector, self.raw, I32(1), mask.raw, zeros.raw)

    def store(self, vector: Term, mask: Term | None = None) -> None:
        if mask is None:
            self.builder.store(vector.raw, self.raw, align=1)
        else:
            # LLVM 22 stores a narrowed vector's element at its old width if it can tell that the mask has one lane.
            mask = mask if vector.is_float or vector.element == I64 else _opaque(mask)
            name = f"llvm.masked.store.{vector.suffix}.p0"
            call_intrinsic(self.builder, name, ir.VoidType(), vector.raw, self.raw, I32(1), mask.raw)

    def store_past_caches(self, vector: Term) -> None:
        """Saves reading the line first. The address must be aligned, and other threads see it only after a fence."""
        store = self.builder.store(vector.raw, self.raw, align=vector.lanes * bits_of(vector.element) // 8)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def prefetch(self, level: int = 2, for_writing: bool = False) -> None:
        hints = I32(int(for_writing)), I32(_CACHE_LEVELS[level]), I32(1)
        call_intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.raw, *hints)

    def fetch_and_add(self, amount: Term | int) -> Term:
        raw = amount.raw if isinstance(amount, Term) else I64(amount)
        return Term(self.builder, self.builder.atomic_rmw("add", self.raw, raw, "acq_rel"))

    def acquire(self) -> Term:
        """Read a counter, and with it whatever was written before another thread raised it."""
        size = bits_of(self.element) // 8
        return Term(self.builder, self.builder.load_atomic(self.raw, "acquire", size, typ=self.element))

    def release(self, value: Term | int) -> None:
        """Write a word, so that a thread which acquires it also sees what was written before."""
        word, size = value.raw if isinstance(value, Term) else I64(value), bits_of(self.element) // 8
        typed = self.builder.inttoptr(self.address.raw, self.element.as_pointer())  # llvmlite takes no opaque one here
        self.builder.store_atomic(word, typed, "release", size)

    def replace(self, expected: Term | int, value: Term | int) -> Term:
        """Atomically write a word if it holds what is expected, and say whether it did."""
        old, new = (item.raw if isinstance(item, Term) else I64(item) for item in (expected, value))
        outcome = self.builder.cmpxchg(self.raw, old, new, "seq_cst")
        return Term(self.builder, self.builder.extract_value(outcome, 1))


def _opaque(mask: Term) -> Term:
    """The same mask, of which the optimizer knows nothing."""
    packed = ir.IntType(mask.lanes)
    word = mask.reinterpret(packed, 0).to(I64, unsigned=True)
    hidden = mask.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [word.raw], side_effect=False)
    hidden.attributes.add("readnone")
    hidden.attributes.add("nounwind")
    return Term(mask.builder, hidden).to(packed).reinterpret(BOOL, mask.lanes)
