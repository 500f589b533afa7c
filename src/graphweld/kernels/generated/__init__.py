"""Kernels that are generated with LLVM for the vector width of this CPU."""
