"""What the benchmarks share: CPU time and peak memory of one piece of work, in a process of its own."""

from __future__ import annotations

import gc
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_work: list[Callable[[], Any]] = []


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    # Above what the process held when the work began.
    extra_mb: float
    result: Any


def measure(work: Callable[[], Any]) -> Measurement:
    """Measures the work in a forked process, so that no run warms a cache or leaves a tag for the next. Needs Linux."""
    _work[:] = [work]  # Inherited by the fork, since a closure cannot be pickled.
    gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_run).result()


def fastest(runs: int, **work: Callable[[], Any]) -> dict[str, Measurement]:
    """Returns each contender's fastest run. They take turns, so that background load affects them equally."""
    rounds = [{name: measure(each) for name, each in work.items()} for _ in range(runs)]
    return {name: min((results[name] for results in rounds), key=lambda m: m.seconds) for name in work}


def _run() -> Measurement:
    before, start = _peak_mb(), time.process_time()
    result = _work[0]()
    return Measurement(time.process_time() - start, _peak_mb(), _peak_mb() - before, result)


def _peak_mb() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
