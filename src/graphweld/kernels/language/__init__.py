"""A small typed language over LLVM IR, so that a kernel reads like its algorithm.

A routine is a Python function that takes a `Code` and a specification of plain values, and emits one native function.
All native parameters and results are 64-bit integers.
"""

from graphweld.kernels.language.code import Code
from graphweld.kernels.language.pointers import Pointer
from graphweld.kernels.language.values import BOOL, F32, F64, I8, I16, I32, I64, Term, Variable

__all__ = ["BOOL", "F32", "F64", "I8", "I16", "I32", "I64", "Code", "Pointer", "Term", "Variable"]
