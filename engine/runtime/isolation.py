"""Runs ExecuTorch's runtime in a child process, because a failed assertion in a kernel aborts the process."""

from __future__ import annotations

import functools
import io
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SECONDS = 120


class ChildCrashed(Exception):
    """The child process ended without a result."""


def in_child(work: Callable[[], _Result], start_method: str = "fork", seconds: float | None = None) -> _Result:
    """Returns what `work` returns, or raises what it raises. Raises TimeoutError if it takes more than `seconds`."""
    return streamed_from_child(functools.partial(_unheard, work), print, start_method, seconds)


def _unheard(work: Callable[[], _Result], send: Callable[[str], None]) -> _Result:
    return work()


def streamed_from_child(
    work: Callable[[Callable[[str], None]], _Result],
    listener: Callable[[str], None],
    start_method: str = "fork",
    seconds: float | None = None,
) -> _Result:
    """Like `in_child`, but `work` gets a function that passes a text to `listener` in this process."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context(start_method).Process(target=_child, args=(work, sender))  # type: ignore[attr-defined]
    child.start()
    sender.close()
    try:
        while True:
            if not receiver.poll(seconds):
                raise TimeoutError(f"ExecuTorch's runtime gave no answer in {seconds} s")
            if not isinstance(message := pickle.loads(receiver.recv_bytes()), str):
                break
            listener(message)
        result, error = message
    except EOFError:
        child.join()
        code = child.exitcode
        raise ChildCrashed(signal.strsignal(-code) if code < 0 else f"exit status {code}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if error is not None:
        raise error
    return result


def _child(work: Callable[[Callable[[str], None]], Any], sender: Any) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # A fork does not inherit the threads of OpenMP's pool, and would wait for them.
    try:
        sender.send_bytes(pickle.dumps((work(sender.send), None)))
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))  # Pickling drops the traceback.
        sender.send_bytes(pickle.dumps((None, error)))
    finally:
        os._exit(0)


def execute(pte: bytes, inputs: Sequence[Any]) -> list[Any] | None:
    """The outputs of `forward`, or None if the runtime fails. Raises TimeoutError if it hangs."""
    import torch  # Imported late, so that `engine run` can start its child before torch is loaded.
    from executorch.runtime import Runtime

    def work() -> bytes:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        program, stream = Runtime.get().load_program(pte), io.BytesIO()
        torch.save(list(program.load_method("forward").execute(list(inputs))), stream)
        return stream.getvalue()

    try:
        return torch.load(io.BytesIO(in_child(work, seconds=_SECONDS)), weights_only=True)
    except TimeoutError:
        raise
    except Exception:
        return None
