"""Temporary changes to process-wide settings."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import logging
import sys
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def logging_disabled() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    with logging_disabled(), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses garbage collection. We allocate many objects and free few, so it would only waste time on torch's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def flush_standard_output() -> None:
    """Native code has a buffer of its own, which must be empty before the descriptor is pointed elsewhere."""
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)
