"""The functions of C's math library that a thread can call, in FP32."""

from typing import Any

from pypto_ops.frontend.builder import intrinsic
from pypto_ops.language.simt.numbers import of_floats


@intrinsic
def sqrt(value: Any) -> Any:
    """As C's `sqrtf`."""
    return of_floats("sqrt", value)


@intrinsic
def cbrt(value: Any) -> Any:
    """As C's `cbrtf`."""
    return of_floats("cbrt", value)


@intrinsic
def exp(value: Any) -> Any:
    """As C's `expf`."""
    return of_floats("exp", value)


@intrinsic
def exp2(value: Any) -> Any:
    """As C's `exp2f`."""
    return of_floats("exp2", value)


@intrinsic
def expm1(value: Any) -> Any:
    """As C's `expm1f`."""
    return of_floats("expm1", value)


@intrinsic
def log(value: Any) -> Any:
    """As C's `logf`."""
    return of_floats("log", value)


@intrinsic
def log2(value: Any) -> Any:
    """As C's `log2f`."""
    return of_floats("log2", value)


@intrinsic
def log10(value: Any) -> Any:
    """As C's `log10f`."""
    return of_floats("log10", value)


@intrinsic
def log1p(value: Any) -> Any:
    """As C's `log1pf`."""
    return of_floats("log1p", value)


@intrinsic
def erf(value: Any) -> Any:
    """As C's `erff`."""
    return of_floats("erf", value)


@intrinsic
def sin(value: Any) -> Any:
    """As C's `sinf`."""
    return of_floats("sin", value)


@intrinsic
def cos(value: Any) -> Any:
    """As C's `cosf`."""
    return of_floats("cos", value)


@intrinsic
def tan(value: Any) -> Any:
    """As C's `tanf`."""
    return of_floats("tan", value)


@intrinsic
def asin(value: Any) -> Any:
    """As C's `asinf`."""
    return of_floats("asin", value)


@intrinsic
def acos(value: Any) -> Any:
    """As C's `acosf`."""
    return of_floats("acos", value)


@intrinsic
def atan(value: Any) -> Any:
    """As C's `atanf`."""
    return of_floats("atan", value)


@intrinsic
def sinh(value: Any) -> Any:
    """As C's `sinhf`."""
    return of_floats("sinh", value)


@intrinsic
def cosh(value: Any) -> Any:
    """As C's `coshf`."""
    return of_floats("cosh", value)


@intrinsic
def tanh(value: Any) -> Any:
    """As C's `tanhf`."""
    return of_floats("tanh", value)


@intrinsic
def rint(value: Any) -> Any:
    """As C's `rintf`."""
    return of_floats("rint", value)


@intrinsic
def round(value: Any) -> Any:
    """As C's `roundf`."""
    return of_floats("round", value)


@intrinsic
def floor(value: Any) -> Any:
    """As C's `floorf`."""
    return of_floats("floor", value)


@intrinsic
def ceil(value: Any) -> Any:
    """As C's `ceilf`."""
    return of_floats("ceil", value)


@intrinsic
def trunc(value: Any) -> Any:
    """As C's `truncf`."""
    return of_floats("trunc", value)


@intrinsic
def atan2(lhs: Any, rhs: Any) -> Any:
    """As C's `atan2f`."""
    return of_floats("atan2", lhs, rhs)


@intrinsic
def copysign(lhs: Any, rhs: Any) -> Any:
    """As C's `copysignf`."""
    return of_floats("copysign", lhs, rhs)


@intrinsic
def fmod(lhs: Any, rhs: Any) -> Any:
    """As C's `fmodf`."""
    return of_floats("fmod", lhs, rhs)


@intrinsic
def pow(lhs: Any, rhs: Any) -> Any:
    """As C's `powf`."""
    return of_floats("pow", lhs, rhs)
