"""Spares the costs of exporting and lowering that do not depend on the program, for runs of many small ones."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from engine import hooks
from engine.errors import private_names

with private_names():
    from torch._export import utils as export_utils
    from torch._subclasses import fake_impls
    from torch.export import exported_program

    _COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
    _stock_ops_of = export_utils._collect_all_valid_cia_ops_for_namespace
    _stock_override = exported_program._override_composite_implicit_decomp

# Tracing makes many short-lived objects. At Python's default, collecting them takes a tenth of the time.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def many_small_programs() -> Iterator[None]:
    """Ops that are registered meanwhile are not seen by torch's scan for composite ones."""
    scan = functools.cache(export_utils._materialize_cpp_cia_ops)
    ops_of = functools.cache(lambda namespace, count: _stock_ops_of(namespace))
    threads, thresholds = torch.get_num_threads(), gc.get_threshold()
    torch.set_num_threads(1)  # Threads would spend longer waiting for each other than computing.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with (
            hooks.patched(export_utils, "export_utils._materialize_cpp_cia_ops", scan),
            hooks.patched(
                export_utils,
                "export_utils._collect_all_valid_cia_ops_for_namespace",
                lambda namespace: ops_of(namespace, len(list(namespace))),
            ),
            hooks.patched(exported_program, "exported_program._override_composite_implicit_decomp", _Overrides()),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
        torch.set_num_threads(threads)


class _Overrides:
    """For each decomposition, torch registers some twenty kernels for each of its thousand composite ops, and removes
    them again. This notes what it registered for an op the first time, and afterwards swaps that in whole.
    """

    def __init__(self) -> None:
        # By op: its kernels during a decomposition, and its rule for fake tensors.
        self._registered: dict[Any, tuple[dict[Any, Any], Any]] = {}

    @contextlib.contextmanager
    def __call__(self, decompositions: dict[Any, Callable[..., Any]]) -> Iterator[None]:
        self._learn({op: rule for op, rule in decompositions.items() if op not in self._registered})
        usual = {op: op.py_kernels for op in decompositions}
        for op, rule in decompositions.items():
            kernels, fake_rule = self._registered[op]
            _set_kernels(op, kernels | {_COMPOSITE: rule})
            if op not in fake_impls.op_implementations_dict:
                fake_impls.register_op_impl(op)(fake_rule)
        try:
            yield
        finally:
            for op, kernels in usual.items():
                _set_kernels(op, kernels)
                fake_impls._deregister_op_impl(op)

    def _learn(self, decompositions: dict[Any, Callable[..., Any]]) -> None:
        with _stock_override(decompositions):
            self._registered |= {
                op: (dict(op.py_kernels), fake_impls.op_implementations_dict[op]) for op in decompositions
            }


def _set_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels = kernels
    op._dispatch_cache.clear()
