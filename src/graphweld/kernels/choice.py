"""How one layer is to run, where there is more than one way."""

from typing import NamedTuple


class Choice(NamedTuple):
    """The defaults leave each decision to the generated kernels' cost models. Fields are stored as integers."""

    onednn: int = False
    side: int = 0  # of Winograd's output tile, or 1 for a plain convolution
    plain: int = False  # no paired products
    cuts: int = 0  # each one more halves the blocks of rows that tasks take, and each one fewer doubles them

    def blocks(self, modelled: int) -> int:
        return max(round(int(modelled) * 2.0**self.cuts), 1) if self.cuts else modelled
