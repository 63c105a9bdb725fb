"""Element-wise functions, in forms whose steps stay within float16's range."""

from __future__ import annotations

import math

from engine.backend.coreml.conversion.helpers import where
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast


def scaled_elu(x: MilTensor, alpha: float, scale: float, input_scale: float) -> MilTensor:
    """torch's `elu`: `scale * x` above 0, and `scale * alpha * (exp(input_scale * x) - 1)` elsewhere."""
    if input_scale == 1:
        return call("elu", x=x, alpha=float(alpha)) * scale
    if alpha * scale == 0:
        return call("relu", x=x) * scale
    exponent = call("minimum", x=x, y=0.0) * abs(input_scale)
    # MIL's elu gives exp - 1 without the subtraction, which would cancel for a small exponent.
    expm1 = call("elu", x=exponent, alpha=1.0)
    if input_scale >= 0:
        return where(x > 0, x * scale, expm1 * (alpha * scale))
    # Here the exponential grows. That factor is applied in two halves, since it may overflow alone.
    half_growth = call("exp", x=exponent * -0.5)
    return where(x > 0, x * scale, expm1 * -(alpha * scale) * half_growth * half_growth)


def acosh(x: MilTensor) -> MilTensor:
    """`log(x + sqrt(x * x - 1))`, with `x` taken out of the root so that no square overflows."""
    x = cast(x, "float32")
    # Both are 1 - 1 / (x * x). The second form does not cancel near 1.
    radicand = where(x > 4, 1 - _square(1 / x), (x - 1) / x * ((x + 1) / x))
    return _log(x) + _log(1 + call("sqrt", x=radicand))


def asinh(x: MilTensor) -> MilTensor:
    """`log(x + sqrt(x * x + 1))`, with a large `x` taken out of the root so that no square overflows."""
    x = cast(x, "float32")
    large, small = call("maximum", x=abs(x), y=1.0), call("minimum", x=abs(x), y=1.0)
    logarithms = _log(large) + _log(small + call("sqrt", x=_square(small) + _square(1 / large)))
    # Near 0 the logarithm's operand rounds to 1, so the Taylor series takes over.
    series = small * (1 - _square(small) * (1 / 6 - _square(small) * (3 / 40)))
    return _sign(x) * where(small < 0.1, series, logarithms)


def atan2(y: MilTensor, x: MilTensor) -> MilTensor:
    """The angle of the point (x, y). It is pi on the negative x axis, and 0 at the origin."""
    y, x = cast(y, "float32"), cast(x, "float32")
    # Two infinities have no quotient, and lie on a diagonal.
    slope = where(abs(y) == abs(x), _sign(y) * _sign(x), y / where(x == 0, 1.0, x))
    half_turn = where(x < 0, where(y < 0, -math.pi, math.pi), 0.0)
    return where(x == 0, _sign(y) * (math.pi / 2), call("atan", x=slope) + half_turn)


def fmod(x: MilTensor, y: MilTensor) -> MilTensor:
    """torch's `fmod`: the remainder that has the sign of `x`. A constant float divisor must not be tiny."""
    if x.dtype == "int32":
        rest = abs(x) % abs(y)
    elif y.constant:
        rest = abs(x) - call("floor", x=abs(x) / abs(y)) * abs(y)
    else:
        # With a tiny divisor the quotient has no exact float. MIL's mod needs none, but the Neural Engine lacks it.
        rest = call("mod", x=abs(x), y=abs(y))
    return where(abs(x) < abs(y), x, _sign(x) * rest)


def _log(x: MilTensor) -> MilTensor:
    return call("log", x=x, epsilon=0.0)


def _square(x: MilTensor) -> MilTensor:
    return call("square", x=x)


def _sign(x: MilTensor) -> MilTensor:
    return call("sign", x=x)
