"""The inner loops of products, as a table with one file for each instruction set.

A row (`microkernel.py`) names an instruction set, a weight format (`formats.py`), a type of activations
(`activations.py`), a tile and an inner step. `kernels/products/` derives packing, blocking and loops from the row.
"""
