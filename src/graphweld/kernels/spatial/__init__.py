"""Kernels that read the neighbours of a pixel. Vectors lie along the channels."""
