"""Keeps the generated files in step with the rules."""

from __future__ import annotations

from pathlib import Path

from engine.authoring.docgen.reference import is_for_other_libraries, reference_pages
from engine.authoring.docgen.schemas import schema_files
from engine.backend.coreml.early_errors import MIL_NAMES
from engine.backend.coreml.vocabulary import check_rules, mil_names
from engine.errors import EngineError
from engine.language.rules.ruleset import RuleSet


def update_files(rules: RuleSet, folder: Path, write: bool) -> dict[str, str]:
    """Checks the generated files, or with `write` updates them. Returns the status of each."""
    statuses = {}
    for name, fresh in (reference_pages(check_rules(rules)) | schema_files() | {MIL_NAMES: mil_names()}).items():
        path = folder / name
        try:
            saved = path.read_text(encoding="utf-8") if path.exists() else ""
            if saved == fresh:
                statuses[name] = "up to date"
            elif write:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(fresh, encoding="utf-8")
                statuses[name] = "written"
            else:
                statuses[name] = (
                    "not compared: it is for other library releases"
                    if is_for_other_libraries(saved, fresh)
                    else "out of date"
                )
        except OSError as error:
            raise EngineError(f"{path}: {error.strerror}") from None
    return statuses
