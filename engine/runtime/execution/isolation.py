"""Runs ExecuTorch's runtime in a child process, because a failed assertion in a kernel aborts the process."""

from __future__ import annotations

import contextlib
import functools
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Work = Callable[[Callable[[str], None]], _Result]
_SECONDS = 120
# How long a child that is told to stop may take to clean up.
_GRACE_SECONDS = 2
_REPEAT_SECONDS = 1


class ChildCrashed(Exception):
    """The child process ended without a result."""


def in_child(work: Callable[[], _Result], seconds: float | None = None) -> _Result:
    """Returns what `work` returns, or raises what it raises. Raises TimeoutError if it takes more than `seconds`.

    On macOS the work is pickled, so it cannot be a closure.
    """
    return streamed_from_child(functools.partial(_unheard, work), print, seconds)


def _unheard(work: Callable[[], _Result], send: Callable[[str], None]) -> _Result:
    return work()


def streamed_from_child(work: _Work[_Result], listener: Callable[[str], None], seconds: float | None = None) -> _Result:
    """Like `in_child`, but `work` gets a function that passes a text to `listener` in this process."""
    receiver, sender = multiprocessing.Pipe()
    # Apple's frameworks cannot be used after a fork.
    child = _Interpreter(sender) if sys.platform == "darwin" else _forked(work, sender)
    try:
        sender.close()
        if isinstance(child, _Interpreter):
            receiver.send_bytes(pickle.dumps(work))
        while True:
            if not receiver.poll(seconds):
                raise TimeoutError(f"ExecuTorch's runtime gave no answer in {seconds} s")
            if not isinstance(message := pickle.loads(receiver.recv_bytes()), str):
                break
            listener(message)
        result, error = message
    except (EOFError, ConnectionResetError):
        child.join()
        code = child.exitcode or 0
        raise ChildCrashed(signal.strsignal(-code) if code < 0 else f"exit status {code}") from None
    except BaseException:
        child.terminate()  # It may have a child of its own to end, such as the compiler.
        child.join(_GRACE_SECONDS)
        raise
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error is not None:
        raise error
    return result


def _forked(work: _Work[Any], sender: Connection) -> Any:
    child = multiprocessing.get_context("fork").Process(target=_child, args=(work, sender))
    child.start()
    return child


class _Interpreter(subprocess.Popen[bytes]):
    """A new Python that waits for its work. multiprocessing's `spawn` would run the user's script a second time."""

    def __init__(self, parent: Connection) -> None:
        settings = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TMPDIR": tempfile.gettempdir()}
        code = f"from {__name__} import _serve; _serve({parent.fileno()})"
        super().__init__([sys.executable, "-P", "-c", code], env=os.environ | settings, pass_fds=[parent.fileno()])

    def join(self, seconds: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)

    @property
    def exitcode(self) -> int | None:
        return self.returncode


def _serve(descriptor: int) -> None:
    parent = Connection(descriptor)
    _child(lambda send: parent.recv()(send), parent)


def _child(work: _Work[Any], sender: Connection) -> None:
    exit_on_termination()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A fork does not inherit the threads of OpenMP's pool, and would wait for them.
    try:
        sender.send_bytes(pickle.dumps((work(sender.send), None)))
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))  # Pickling drops the traceback.
        sender.send_bytes(pickle.dumps((None, error)))
    finally:
        os._exit(0)


def exit_on_termination() -> None:
    """Makes SIGTERM and SIGHUP unwind the stack, which removes temporary folders and ends child processes."""
    is_leaving = False

    def insist(number: int) -> None:
        """A library's bare `except`, or a finalizer, may swallow the exit. Then only another signal ends the work."""
        main = threading.main_thread()
        while True:
            time.sleep(_REPEAT_SECONDS)
            if not (main.is_alive() and main.ident):
                return
            signal.pthread_kill(main.ident, number)

    def leave(number: int, frame: object) -> None:
        nonlocal is_leaving
        if not is_leaving:
            is_leaving = True
            threading.Thread(target=insist, args=(number,), daemon=True).start()
        if not isinstance(sys.exception(), SystemExit):  # A second signal must not interrupt the cleanup.
            raise SystemExit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, leave)


def execute(pte: bytes, inputs: Sequence[Any]) -> list[Any] | None:
    """The outputs of `forward`, or None if the runtime fails. Raises TimeoutError if it hangs."""
    # Imported late, so that `engine run` can start its child before torch is loaded. A fork inherits both.
    import executorch.runtime  # noqa: F401
    import torch

    try:
        saved = in_child(functools.partial(_forward, bytes(pte), list(inputs)), _SECONDS)
        return torch.load(io.BytesIO(saved), weights_only=True)
    except TimeoutError:
        raise
    except Exception:
        return None


def _forward(pte: bytes, inputs: list[Any]) -> bytes:
    import torch
    from executorch.runtime import Runtime

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    program, stream = Runtime.get().load_program(pte), io.BytesIO()
    torch.save(list(program.load_method("forward").execute(inputs)), stream)
    return stream.getvalue()
