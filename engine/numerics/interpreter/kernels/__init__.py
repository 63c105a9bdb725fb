"""What each MIL op computes, one module per family. Importing a module registers its kernels."""

from engine.numerics.interpreter.kernels import (  # noqa: F401
    activations,
    control_flow,
    convolution,
    creation,
    elementwise,
    gather_scatter,
    layout,
    linear_algebra,
    normalization,
    quantization,
    recurrent,
    reductions,
    resizing,
    selection,
    slicing,
    state,
)
from engine.numerics.interpreter.kernels.registry import KERNELS

__all__ = ["KERNELS"]
