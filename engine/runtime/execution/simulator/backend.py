"""The Python half of the simulated backend. backend.cpp calls it to load, run and unload each delegate."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int32, c_size_t, c_ssize_t, c_void_p
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime
from torch import Tensor

from engine.backend.coreml.packages import SavedFunction, read_delegate
from engine.backend.coreml.pte_files import BACKEND
from engine.errors import EngineError, first_line
from engine.numerics.interpreter.execution import InvalidProgram, NotChecked
from engine.runtime.execution.delegates import DeclaredResult, EdgeFault, LoadedDelegate, SavedDelegate
from engine.runtime.execution.simulator.library import SimulatorUnavailable, built_library

_MAX_RANK = 16
_Load = CFUNCTYPE(c_ssize_t, c_void_p, c_size_t, c_void_p)
_Run = CFUNCTYPE(c_int, c_ssize_t, POINTER(c_void_p), c_size_t)
_Unload = CFUNCTYPE(None, c_ssize_t)
_Receive = CFUNCTYPE(None, c_void_p, c_size_t)


class _TensorView(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("sizes", c_int32 * _MAX_RANK),
        ("strides", c_int32 * _MAX_RANK),
    )


class _Callbacks(ctypes.Structure):
    _fields_ = (("load", _Load), ("run", _Run), ("unload", _Unload))


class SimulatedDelegate:
    """One loaded delegate, with its own Core ML state."""

    def __init__(self, saved: SavedFunction) -> None:
        self.saved = saved
        # Keeping the weights as float32 takes more memory, and spares each call their conversion.
        self._loaded = LoadedDelegate(SavedDelegate(saved, [], []), keep_constants=True)

    def run(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """`outputs` are the runtime's tensors for the results. Only their dtypes, ranks and layouts are read."""
        if len(outputs) != len(self.saved.outputs):
            raise EdgeFault("the call and the Core ML model differ in their numbers of inputs or outputs")
        self._loaded.delegate.results = [
            DeclaredResult(name, output.dtype, output.dim(), output.is_contiguous())
            for name, output in zip(self.saved.outputs, outputs, strict=True)
        ]
        self._loaded.delegate.require_no_faults()
        return self._loaded(inputs, [])


class _Backend:
    def __init__(self) -> None:
        path = built_library()
        try:
            self._library = library = ctypes.CDLL(str(path))
        except OSError as error:
            raise SimulatorUnavailable(f"the simulator does not load ({error}); delete {path} to rebuild it") from None
        library.view_tensor.argtypes = (c_void_p, POINTER(_TensorView))
        library.resize.argtypes = (c_void_p, POINTER(c_int32), c_size_t)
        library.read_named_data.argtypes = (c_void_p, c_char_p, _Receive)
        for function in (library.install, library.view_tensor, library.resize, library.read_named_data):
            function.restype = c_bool
        self.delegates: dict[int, SimulatedDelegate] = {}
        self._handles = itertools.count(1)
        self._callbacks = _Callbacks(
            _Load(self._catching(self._load)), _Run(self._catching(self._run)), _Unload(self._unload)
        )
        if not library.install(ctypes.byref(self._callbacks)):
            raise SimulatorUnavailable("ExecuTorch's runtime refused to register the simulated Core ML backend")
        atexit.register(library.disconnect)

    def _catching(self, callback: Callable[..., int]) -> Callable[..., int]:
        """An exception cannot pass through C++, so it is logged and kept, and the callback returns 0."""

        def call(*args: Any) -> int:
            try:
                return callback(*args)
            except BaseException as error:
                _latest.error = error
                self._library.log_error(describe(error).encode(errors="replace"))
                return 0

        return call

    def _load(self, address: int, size: int, named_data: int | None) -> int:
        saved = read_delegate(_bytes_at(address, size), functools.partial(self._named_data, named_data))
        handle = next(self._handles)
        self.delegates[handle] = SimulatedDelegate(saved)
        return handle

    def _named_data(self, named_data: int | None, key: str) -> bytes:
        found: list[bytes] = []
        self._library.read_named_data(named_data, key.encode(), _Receive(lambda *at: found.append(_bytes_at(*at))))
        if not found:
            raise EngineError(f"the file lacks the shared Core ML model {key!r}")
        return found[0]

    def _run(self, handle: int, values: Any, count: int) -> int:
        delegate, values = self.delegates[handle], values[:count]
        tensors, split = [self._tensor(value) for value in values], len(delegate.saved.inputs)
        results = delegate.run(tensors[:split], tensors[split:])
        for name, value, result in zip(delegate.saved.outputs, values[split:], results, strict=True):
            if not self._library.resize(value, (c_int32 * result.dim())(*result.shape), result.dim()):
                raise EdgeFault(f"`{name}` has shape {list(result.shape)}, which does not fit the planned tensor")
            self._tensor(value).copy_(result)
        return 1

    def _unload(self, handle: int) -> None:
        del self.delegates[handle]

    def _tensor(self, value: int) -> Tensor:
        """A tensor that aliases the runtime's memory."""
        view = _TensorView()
        if not self._library.view_tensor(value, view):
            raise EdgeFault("a number is passed or returned, and the runtime exchanges only tensors with Core ML")
        sizes, dtype = view.sizes[: view.rank], get_scalar_type(ScalarType(view.dtype))
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        if not view.data:
            raise EdgeFault("an input or an output has no memory")
        memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(view.data)
        return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, view.strides[: view.rank])


def _bytes_at(address: int, size: int) -> bytes:
    return bytes((ctypes.c_char * size).from_address(address))  # ctypes.string_at stops at 2 GB.


_installed: list[_Backend] = []
_installing, _latest = threading.Lock(), threading.local()


def simulate() -> None:
    """Lets ExecuTorch's own `Runtime` and runners load Core ML files in this process.

    Delegates then run in the reference interpreter, so no result is a measurement of Apple hardware. The first use
    compiles a small C++ file. This does nothing where the runtime has a Core ML backend already, as on a Mac.
    """
    with _installing:
        if BACKEND not in Runtime.get().backend_registry.registered_backend_names:
            _installed.append(_Backend())


def is_simulated() -> bool:
    return bool(_installed)


def take_error() -> BaseException | None:
    """Returns and forgets the exception that last made a simulated delegate fail in this thread."""
    return vars(_latest).pop("error", None)


def describe(error: BaseException) -> str:
    if isinstance(error, NotChecked):
        return f"the simulator cannot run {error}"
    return str(error) if isinstance(error, EdgeFault | InvalidProgram | EngineError) else first_line(error)
