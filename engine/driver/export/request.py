"""The entry to an export, for the command and for Python. It refuses what it can before torch is imported."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.driver.export.dependencies import require_extra
from engine.driver.export.folder import check_replaceable
from engine.driver.export.manifest import Prefill, task_named
from engine.driver.export.result import Export
from engine.errors import EngineError
from engine.language.rules.devices import Device
from engine.language.rules.loader import Rules, read_rules


def request_export(
    source: str | os.PathLike[str],
    folder: Path,
    *,
    task: str | None,
    context: int | None,
    prefill: str | None,
    chunk: int | None,
    min_db: float | None,
    max_kl: float | None,
    trust_remote_code: bool,
    rules: Rules,
    options: dict[str, Any],
    recorded_options: dict[str, Any],
    step: Callable[[str], None],
) -> Export:
    """options: the keywords of `configure_lowering`.
    recorded_options: what the saved plan records of them.
    """
    if prefill not in (None, *Prefill):
        raise EngineError(f"prefill is {' or '.join(Prefill)}, not {prefill!r}")
    for flag, limit in (("--min-db", min_db), ("--max-kl", max_kl)):
        if limit is not None and not (isinstance(limit, int | float) and math.isfinite(limit)):
            raise EngineError(f"{flag} is a finite number, not {limit!r}")
    task_name, rule_set = task_named(task) if task else None, read_rules(rules)
    Device.named(options.get("chip"), options.get("os"))
    check_replaceable(folder)
    require_extra("transformers")
    step(f"loading {os.fspath(source)}")
    from engine.driver.export.checkpoint import Checkpoint

    checkpoint = Checkpoint(source, trust_remote_code)
    from engine.driver.export.exporter import export_task
    from engine.driver.export.tasks.base import Sizes
    from engine.driver.export.tasks.task_detection import load_task
    from engine.runtime.verification.compression.limits import LossOptions

    sizes = Sizes(context, Prefill(prefill) if prefill else None, options.get("shapes") or {}, chunk)
    loaded, limits = load_task(checkpoint, task_name, sizes), LossOptions(None, min_db, max_kl)
    return export_task(loaded, folder, rule_set, options, limits, recorded_options, step)
