"""The ops that run the backend's generated kernels."""

from pypto_ops.ops.generated import fused, fused_into, fused_siblings  # noqa: F401
