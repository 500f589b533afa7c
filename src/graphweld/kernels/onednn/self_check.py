"""Compares oneDNN's int8 and bf16 with NumPy before their first use, since no test has run them on their hardware."""

import functools
import warnings

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphweld.errors import GraphweldWarning
from graphweld.kernels.memory import allocate
from graphweld.kernels.onednn.library import Library
from graphweld.kernels.onednn.openmp import with_team
from graphweld.kernels.onednn.primitives import (
    ADD,
    BIAS,
    ELU,
    LINEAR,
    RELU,
    RESULT,
    ROUND,
    SCALES,
    SCRATCHPAD,
    SOURCE,
    WEIGHTS,
    ZERO_POINT,
    Description,
    PostOp,
    Problem,
    addend_roles,
    execute,
    reorder,
)

# Large enough for AMX's tiles, with a ragged end.
_SIDE, _CHANNELS, _FILTERS = 7, 128, 72
_WEIGHT_LEVELS = np.arange(-128, 128)


def is_sound(library: Library, problem: Problem) -> bool:
    """Raises `Refused` if oneDNN has no code for a usual problem of this kind."""
    kind = problem.operation, problem.source_type, problem.result_type, problem.has_zero_point
    return problem.source_type == "float32" or _verdict(library, *kind)


@functools.cache
def _verdict(library: Library, operation: str, source_type: str, result_type: str, has_zero_point: bool) -> bool:
    problem = _sample_problem(operation)._replace(
        source_type=source_type, result_type=result_type, has_zero_point=has_zero_point
    )
    if with_team(lambda: _agrees_with_numpy(library, problem)):
        return True
    message = f"oneDNN's {source_type} {operation} differs from NumPy on this CPU, so a generated kernel is used"
    warnings.warn(message, GraphweldWarning, stacklevel=1)
    return False


def _sample_problem(operation: str) -> Problem:
    if operation == "matmul":
        shapes = (_SIDE * _SIDE, _CHANNELS), (_CHANNELS, _FILTERS), (_SIDE * _SIDE, _FILTERS)
        return Problem(operation, *shapes, (0, 1), (), True, (), 1)
    images = (1, _CHANNELS, _SIDE, _SIDE), (_FILTERS, _CHANNELS, 3, 3), (1, _FILTERS, _SIDE, _SIDE)
    return Problem(operation, *images, (0, 2, 3, 1), ((1, 1), (0, 0), (1, 1), (1, 1)), True, (), 1)


def _agrees_with_numpy(library: Library, problem: Problem) -> bool:
    """Operands are whole numbers and scales are powers of two, so nothing is rounded but an 8-bit result."""
    random = np.random.default_rng(0)
    levels = np.iinfo(problem.source_type) if problem.is_integer else np.iinfo(np.int8)
    source = random.integers(levels.min, levels.max + 1, (_SIDE, _SIDE, _CHANNELS))
    weights, zero = random.choice(_WEIGHT_LEVELS, problem.weights), 5 * problem.has_zero_point
    bias, addend = random.integers(-9, 9, _FILTERS), random.integers(0, 9, (_SIDE, _SIDE, _FILTERS))
    scales = 2.0 ** random.integers(-13, -10, _FILTERS)
    arrays = {BIAS: bias.astype(np.float32), SCALES: scales.astype(np.float32), ZERO_POINT: np.array([zero], np.int32)}
    if problem.is_integer:
        chain = PostOp(ADD, dtype="uint8"), PostOp(RELU), PostOp(ROUND), PostOp(LINEAR, 1, 3)
        problem = problem._replace(post_ops=chain, has_scales=True)
        arrays[SOURCE] = source.astype(problem.source_type)
        expected = np.rint(np.maximum(_product(source - zero, weights) * scales + bias + addend, 0)) + 3
    else:
        problem = problem._replace(post_ops=(PostOp(ADD), PostOp(ELU)))
        arrays[SOURCE], weights = _as_bfloat16(source), weights.astype(np.float32)
        expected = np.maximum(_product(source, weights) + bias + addend, 0)
    if problem.result_type != "float32":
        expected = np.minimum(expected, np.iinfo(problem.result_type).max)
    description = Description(library, problem)
    arrays[addend_roles(problem.post_ops)[0]] = addend.astype(problem.post_ops[0].dtype)
    arrays[RESULT] = np.zeros(expected.shape, problem.result_type)
    arrays |= {role: allocate(description.layouts[role].size + 1) for role in (WEIGHTS, SCRATCHPAD)}
    reorder(library, weights, description.layouts[WEIGHTS], arrays[WEIGHTS], 1)
    execute(library, description.primitive(), description.layouts, arrays, 1)
    return np.array_equal(arrays[RESULT], expected)


def _as_bfloat16(whole: np.ndarray) -> np.ndarray:
    return (whole.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _product(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if weights.ndim == 2:
        return image.astype(np.float64) @ weights
    windows = sliding_window_view(np.pad(image.astype(np.float64), ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
    return np.tensordot(windows, weights, ((2, 3, 4), (1, 2, 3)))
