"""Control flow and calls within the function being emitted."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from llvmlite import ir

from graphweld.kernels.language.pointers import ADDRESS, Pointer, Vector
from graphweld.kernels.language.values import F32, I32, I64, Term, Variable, call_intrinsic
from graphweld.kernels.machine import Machine

if TYPE_CHECKING:
    from graphweld.kernels.arguments import Arguments

Record = TypeVar("Record", bound="Arguments")


class Code:
    """A Python `for` over one of the loops below emits its body, and does not repeat it."""

    def __init__(self, module: ir.Module, name: str, machine: Machine) -> None:
        self.machine, self.lanes = machine, machine.lanes
        self._module, self._name = module, name

    def parameters(self, count: int) -> list[Term]:
        """Start the function. Call this first."""
        function = ir.Function(self._module, ir.FunctionType(I64, [I64] * count), self._name)
        function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        return [Term(self.builder, argument) for argument in function.args]

    def task(self, record: type[Record]) -> tuple[Record, Term, Pointer]:
        """Start a function that the runner calls. Gives its arguments, the task's number and the thread's scratch."""
        arguments, number, scratch = self.parameters(3)
        return self.read(record, arguments, number), number, Pointer.at(scratch)

    def doubled(self) -> "Code":
        """Emits into the same function, with vectors twice as long. LLVM splits each, and alternates the halves."""
        twin = copy.copy(self)
        twin.lanes = 2 * self.lanes
        return twin

    def read(self, record: type[Record], address: Term | Pointer, task: Term | None = None) -> Record:
        """Load a record of `Arguments`."""
        return record.read(self, address, task)

    def leave(self, result: Term | int = 0) -> None:
        self.builder.ret(self.integer(result).raw)

    def integer(self, number: Term | int, element: ir.Type = I64) -> Term:
        return number if isinstance(number, Term) else Term(self.builder, element(number))

    def vector(self, number: float, element: ir.Type = F32) -> Term:
        return Term(self.builder, ir.Constant(ir.VectorType(element, self.lanes), None)).like(number)

    def lane_numbers(self, lanes: int = 0) -> Term:
        lanes = lanes or self.lanes
        return Term(self.builder, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))

    def lanes_below(self, count: Term, lanes: int = 0) -> Term:
        return self.lane_numbers(lanes) < count

    def variable(self, first: Term | int, in_memory: bool = False) -> Variable:
        """One that is `in_memory` leaves the registers to others."""
        first = self.integer(first)
        slot = self._entry.alloca(first.type)
        slot.type = ADDRESS
        if in_memory:  # once its address has escaped, LLVM has to keep it there
            self.assembly("", "r", None, Pointer(self.builder, slot, first.type))
        return Variable(first, slot)

    def stack(self, element: ir.Type, count: int) -> Pointer:
        slot = self._entry.alloca(element, count)
        slot.type, slot.align = ADDRESS, 64
        return Pointer(self.builder, slot, element)

    def align_stack(self) -> None:
        """For a routine that spills vectors in its inner loop. LLVM would let them straddle cache lines."""
        self.builder.function.attributes.alignstack = 64
        self.builder.function.attributes.add("noredzone")

    def zeros(self, vectors: int) -> Pointer:
        row = self.stack(F32, vectors * self.lanes)
        for vector in range(vectors):
            (row + vector * self.lanes).store(self.vector(0.0))
        return row

    @contextlib.contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def either(self, condition: Term) -> Iterator[bool]:
        """Emit the body twice, once for each outcome."""
        with self.builder.if_else(condition.raw) as branches:
            for outcome, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield outcome

    @contextlib.contextmanager
    def loop(self) -> Iterator[Any]:
        """Repeat the body. It gets a function that ends the loop unless a condition holds."""
        start, end = self.builder.append_basic_block(), self.builder.append_basic_block()

        def go_on_if(condition: Term) -> None:
            rest = self.builder.append_basic_block()
            self.builder.cbranch(condition.raw, rest, end)
            self.builder.position_at_end(rest)

        self.builder.branch(start)
        self.builder.position_at_end(start)
        yield go_on_if
        self.builder.branch(start)
        self.builder.position_at_end(end)

    def range(self, start: Term | int, stop: Term | int | None = None, step: Term | int = 1) -> Iterator[Term]:
        start, stop = (0, start) if stop is None else (start, stop)
        counter = self.variable(start)
        with self.loop() as go_on_if:
            index = counter.get()
            go_on_if(index < stop)
            yield index
            counter.set(Term(self.builder, self.builder.add(index.raw, self.integer(step).raw, flags=["nsw"])))

    def vectors(self, count: Term, lanes: int = 0) -> Iterator[Vector]:
        """Cover `count` elements with whole vectors and then a masked one. Yields the offset and the mask."""
        lanes = lanes or self.lanes
        whole = count & -lanes
        for offset in self.range(0, whole, lanes):
            self._vector = Vector(offset, None, lanes)
            yield self._vector
        with self.when(whole < count):
            self._vector = Vector(whole, self.lanes_below(count - whole, lanes), lanes)
            yield self._vector

    def sum(self, terms: Iterable[Term]) -> Term:
        """Add up float32 vectors, as in `code.sum(x[at] for at in code.vectors(count))`. Each lane has the total."""
        total = self.variable(self.vector(0.0))
        for term in terms:
            _, mask = self._vector
            total.set(total + (term if mask is None else mask.select(term, 0.0)))
        return total.get().fold(Term.__add__)

    def call(self, function: Term, *arguments: Term | Pointer | int) -> Term:
        words = [(item.address if isinstance(item, Pointer) else self.integer(item)).raw for item in arguments]
        target = self.builder.inttoptr(function.raw, ir.FunctionType(I64, [I64] * len(words)).as_pointer())
        return Term(self.builder, self.builder.call(target, words))

    def intrinsic(self, name: str, result: ir.Type | None, *arguments: Term | Pointer) -> Term:
        return call_intrinsic(self.builder, name, result or ir.VoidType(), *(item.raw for item in arguments))

    def assembly(self, text: str, constraints: str, result: ir.Type | None, *arguments: Term | Pointer) -> Term:
        """Emit instructions as written, and in the order written."""
        operands = [item.raw for item in arguments]
        signature = ir.FunctionType(result or ir.VoidType(), [operand.type for operand in operands])
        return Term(self.builder, self.builder.asm(signature, text, constraints, operands, side_effect=True))

    def update(self, register: Term, text: str, *inputs: Term, temporaries: int = 0) -> Term:
        """x86 vector instructions that change `$0`. The temporaries come next, then `$0` again, then the inputs."""
        constraints = ",".join(["=v", *["=&v"] * temporaries, "0", *["v"] * len(inputs)])
        if not temporaries:
            return self.assembly(text, constraints, register.type, register, *inputs)
        results = self.assembly(
            text, constraints, ir.LiteralStructType([register.type] * (1 + temporaries)), register, *inputs
        )
        return Term(self.builder, self.builder.extract_value(results.raw, 0))

    def load_by(self, instruction: str, source: Pointer) -> Term:
        """Load a float32 vector with exactly this x86 instruction."""
        loaded = self.assembly(f"{instruction} $1, $0", "=v,*m", ir.VectorType(F32, self.lanes), source)
        loaded.raw.arg_attributes[0] = _ElementType()
        return loaded


class _ElementType(ir.values.ArgumentAttributes):
    """LLVM wants the type behind a memory operand, which llvmlite cannot spell for an opaque pointer."""

    def __bool__(self) -> bool:
        return True

    def _to_list(self, typ: ir.Type) -> list[str]:
        return ["elementtype(float)"]
