"""Native kernels, and the language that they are written in. docs/writing-kernels.md is the guide.

The names in `__all__` are public. The built-in kernels, in the submodules, are made of the same parts.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Kernel choices that `disable=` switches off, beside the names of properties.
SWITCHES = (
    "concat_in_place",
    "native",
    "native_loops",
    "onednn",
    "paired_products",
    "parallel_nodes",
    "skip_masked",
    "winograd",
)
