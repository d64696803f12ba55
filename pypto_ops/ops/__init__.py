"""Registers `torch.ops.pypto.*`. Each file here holds an op's record, and needs no listing."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
