"""Runs ExecuTorch's runtime in a process of its own, because a kernel that meets a dtype it lacks may abort."""

from __future__ import annotations

import io
import multiprocessing
import os
from collections.abc import Sequence
from typing import Any

import torch
from executorch.runtime import Runtime

_SECONDS = 120


def execute(pte: bytes, inputs: Sequence[Any]) -> list[Any] | None:
    """The outputs of `forward`, or None if the runtime fails. Raises TimeoutError if it hangs."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_execute, args=(pte, inputs, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(_SECONDS):
            raise TimeoutError(f"ExecuTorch's runtime gave no answer in {_SECONDS} s")
        return torch.load(io.BytesIO(receiver.recv_bytes()), weights_only=True)
    except EOFError:
        return None
    finally:
        child.kill()
        child.join()
        receiver.close()


def _execute(pte: bytes, inputs: Sequence[Any], sender: Any) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        torch.set_num_threads(1)
        program, stream = Runtime.get().load_program(pte), io.BytesIO()
        torch.save(list(program.load_method("forward").execute(list(inputs))), stream)
        sender.send_bytes(stream.getbuffer())
    finally:
        os._exit(0)  # The parent reads a failure from the closed pipe.
