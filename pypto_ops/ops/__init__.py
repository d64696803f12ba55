"""Registers `torch.ops.pypto.*`. Each op plans a tiling and launches a kernel from `kernels/`."""

import importlib
import pkgutil

from pypto_ops.registry.sharding import register_with_dtensor

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
register_with_dtensor()
