"""Imports the user's modules that define operators or register backends."""

import importlib
import os
import runpy
from collections.abc import Iterable

from graphweld.errors import GraphweldError


def import_modules(names: Iterable[str]) -> None:
    """Each name is a module's, or the path of a `.py` file."""
    for name in names:
        try:
            if name.endswith(".py"):
                runpy.run_path(name, run_name=os.path.basename(name).removesuffix(".py"))
            else:
                importlib.import_module(name)
        except Exception as error:
            raise GraphweldError(f"cannot import {name}: {type(error).__name__}: {error}") from error
