"""A graph partitioner and CPU inference engine.

The names in `__all__` are the public API. A submodule that is not among them is private and may change in any release.
"""

import lazy_loader

__version__ = "0.1.0"

# __init__.pyi lists the names. Each is imported on first use, because `onnx_ir` alone takes about a second.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
