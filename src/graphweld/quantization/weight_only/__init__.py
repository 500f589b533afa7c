"""Quantizes weights alone, in blocks, with no calibration data."""
