"""Kernels that keep integers and float64 in their own types, where formulas would round them to float32."""
