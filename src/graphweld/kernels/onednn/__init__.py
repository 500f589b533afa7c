"""Convolutions and dense layers through the C API of oneDNN 3, which is loaded at run time."""
