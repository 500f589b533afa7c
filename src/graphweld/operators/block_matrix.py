"""A matrix of weights quantized in blocks, whichever operator spells it."""

from dataclasses import dataclass

import numpy as np

# What the 16 codes of bitsandbytes' two types stand for.
_FP4_SIZES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
FP4_LEVELS = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """One code to a byte, from several along the last axis with the low bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (2**bits - 1)).reshape(*packed.shape[:-1], packed.shape[-1] * len(shifts))


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    step = 8 // bits
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // step)), np.uint8)
    for first in range(step):
        part = codes[..., first::step]
        packed[..., : part.shape[-1]] |= part << first * bits
    return packed


@dataclass(frozen=True)
class BlockMatrix:
    """A row of each array is a column of the weights. `scales` and `zeros` are float32, with one for each block.

    A weight is its code less the zero point, or else its entry in `levels`, times the scale. The zero point is the
    middle code by default. Terms belong to blocks in runs of `block_size`, unless `blocks` says otherwise.
    """

    codes: np.ndarray
    bits: int
    depth: int
    block_size: int
    scales: np.ndarray
    zeros: np.ndarray | None = None
    blocks: np.ndarray | None = None
    levels: tuple[float, ...] = ()

    @classmethod
    def of_integers(
        cls, integers: np.ndarray, block_size: int, scales: np.ndarray, zeros: np.ndarray | None
    ) -> "BlockMatrix":
        """From one integer of at most 8 bits to an element, whose zero point is 0 by default."""
        bits = int(integers.dtype.name.partition("int")[2])
        offset = 0 if integers.dtype.name.startswith("u") else 2 ** (bits - 1)
        codes = pack_codes((integers.view(np.uint8) ^ offset) & (2**bits - 1), bits)
        points = np.full(scales.shape, offset, np.float32) + (0 if zeros is None else zeros.astype(np.float32))
        return cls(codes, bits, integers.shape[1], block_size, scales.astype(np.float32), points)

    def block_of_terms(self) -> np.ndarray:
        return np.arange(self.depth) // self.block_size if self.blocks is None else self.blocks

    def select_terms(self, terms: np.ndarray) -> np.ndarray:
        """The packed codes of these terms."""
        return pack_codes(unpack_codes(self.codes, self.bits)[:, terms], self.bits)

    def dequantized(self) -> np.ndarray:
        codes, blocks = unpack_codes(self.codes, self.bits)[:, : self.depth], self.block_of_terms()
        if self.levels:
            return np.array(self.levels, np.float32)[codes] * self.scales[:, blocks]
        zeros = np.float32(2 ** (self.bits - 1)) if self.zeros is None else self.zeros[:, blocks]
        return (codes - zeros) * self.scales[:, blocks]
