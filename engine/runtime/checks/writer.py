"""Records the checks of a lowered model once, and writes them as a checks file, a bundled program, or both."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.backend.coreml.pte_files import PteSource, read_pte
from engine.output_files import write_whole
from engine.runtime.checks.bundled_program import bundled_program
from engine.runtime.checks.file_format import write_checks
from engine.runtime.checks.recorder import record_checks


def save_check_files(
    programs: Mapping[str, Any],
    pte: PteSource,
    checks_path: Path | None,
    bundled_path: Path | None,
    samples: list[Any] | None,
    atol: float | None,
    rtol: float | None,
) -> None:
    file = read_pte(pte)
    checks = record_checks(programs, file, atol, rtol, samples)
    if bundled_path:
        write_whole(bundled_path, lambda stream: stream.write(bundled_program(file, checks)))
    if checks_path:
        write_whole(checks_path, lambda stream: write_checks(checks, stream))
