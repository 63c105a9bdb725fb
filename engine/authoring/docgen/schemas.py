"""The JSON Schemas of rule files and plans, generated from the models."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import jsonschema
from pydantic import TypeAdapter

from engine.errors import RuleError
from engine.graph.planning.causes import Cause
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import Summary
from engine.language.rules.chips import ChipsFile
from engine.language.rules.format import FileSpec
from engine.language.rules.rule_file import RuleFile
from engine.reports.neural_engine.outlook import Outlook
from engine.reports.saved_plan import About, MethodExtras

_DIALECT: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def rules_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _DIALECT | FileSpec.model_json_schema() | {"title": "coreml-rules rule file"}
    cases = schema["$defs"]["RuleSpec"]["properties"]["cases"]
    # A case may be written as its condition alone.
    cases["additionalProperties"] = {"anyOf": [cases["additionalProperties"], {"type": ["string", "boolean"]}]}
    return schema


@dataclass(kw_only=True)
class SavedMethod(About, MethodExtras, Plan):
    """One method's plan. The keys from `quiet_rules` on are written by `--plan` only."""


def plan_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _DIALECT | TypeAdapter(SavedMethod).json_schema() | {"title": "coreml-rules plan"}
    outlook, cause = TypeAdapter(Outlook | None).json_schema(), TypeAdapter(Cause).json_schema()
    schema["$defs"] |= outlook.pop("$defs") | cause.pop("$defs")
    schema["properties"] |= {
        "summary": TypeAdapter(Summary).json_schema(),
        "causes": {"type": "array", "items": cause},
        "neural_engine_summary": outlook,
    }
    return schema


def schema_files() -> dict[str, str]:
    schemas = {"rules": rules_schema(), "plan": plan_schema(), "chips": _DIALECT | ChipsFile.model_json_schema()}
    return {f"schema/{name}.schema.json": json.dumps(schema, indent=1) + "\n" for name, schema in schemas.items()}


def check_against_schema(files: tuple[RuleFile, ...]) -> None:
    """Validates the files against the JSON Schema, so that editors accept whatever the loader does."""
    validator = jsonschema.Draft202012Validator(rules_schema())
    for file in files:
        if error := jsonschema.exceptions.best_match(validator.iter_errors(file.data)):
            raise RuleError(file.document.where(tuple(error.absolute_path)), error.message)
