"""What a program written against a release can depend on, read from the running code."""

import inspect
import re
import zipfile

import torch
import typer.main
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.cli import app
from examples import camera_policy
from tests.cli.support import POLICY, ROOT, run_json
from tests.driver.export import checkpoints
from tests.models import export


def _parameters(function):
    return {
        name: [position if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name, repr(p.default)]
        for position, (name, p) in enumerate(inspect.signature(function).parameters.items())
    }


def _attributes(value):
    return sorted(name for name in dir(value) if not name.startswith("_"))


def python_surface():
    signatures = {name: _parameters(getattr(engine, name)) for name in engine.__all__ if not name.endswith("Error")}
    return {"names": engine.__all__, "signatures": signatures} | {
        "attributes": {name: _attributes(value) for name, value in objects().items()}
    }


def command_surface():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for p in command.params for flag in p.opts + p.secondary_opts)
        for name, command in commands.items()
    }


def language_surface():
    """By section of the reference, which `engine docs --check` keeps equal to the language."""
    sections = (ROOT / "docs/reference/language.md").read_text().split("\n## ")[1:]
    return {text.splitlines()[0]: sorted(re.findall(r"^\| `(\w+)", text, re.MULTILINE)) for text in sections}


def key_paths(data, path=""):
    """Every key of a JSON value. Those under `values` are data."""
    if isinstance(data, list):
        return sorted({found for item in data for found in key_paths(item, path)})
    if not isinstance(data, dict) or path.endswith(".values"):
        return []
    return sorted(
        {found for key, item in data.items() for found in [f"{path}.{key}", *key_paths(item, f"{path}.{key}")]}
    )


def missing(released, now, path=""):
    """What the release had and the code lacks. Additions are free, but a parameter keeps its place and default."""
    if isinstance(released, dict):
        lost = [f"{path}/{key}" for key in released if key not in now]
        return lost + [
            gone for key in released if key in now for gone in missing(released[key], now[key], f"{path}/{key}")
        ]
    return [f"{path}/{item}" for item in released if item not in now]


def objects():
    program = torch.export.export(*camera_policy.build())
    partitioner = engine.RulesPartitioner("ios18")
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    plan, rules = partitioner.plan, engine.load_rules()
    failed = engine.verify(export(lambda s, x: (x * 9).exp().sqrt(), torch.tensor([2.0])), stock=True)
    return {
        "RulesPartitioner": partitioner,
        "Plan": plan,
        "Plan.summary": plan.summary,
        "Plan.nodes": plan.nodes[0],
        "Plan.nodes.findings": plan.nodes[0].findings[0],
        "Plan.partitions": plan.partitions[0],
        "Plan.state": plan.state[0],
        "RuleSet": rules,
        "RuleSet.rules": rules["gelu-tanh"],
        "RuleError": engine.RuleError("file", "problem"),
        "explain": engine.explain(next(iter(program.graph.nodes))),
        "neural_engine": engine.neural_engine(program, rules="ios18"),
        "verify": failed,
        "verify.outputs": failed.outputs[0],
        "verify.culprit": failed.culprit,
    }


def json_surface(folder):
    commands = {
        "lower": ["lower", POLICY, "-o", folder / "m.pte", "--verify"],
        "check": ["check", POLICY, "--baseline", ROOT / "tests/released/316a3a8/plan.json", "--rules", "ios18"],
        "check, two packs": ["check", POLICY, "--rules", "ios17", "--rules", "ios18"],
        "explain": ["explain", "camera_policy.py:17", "--model", POLICY],
        "explain, an op": ["explain", "gelu"],
        "verify": ["verify", POLICY],
        "ane": ["ane", folder / "m.pte"],
        "report": ["report", POLICY, "-o", folder / "m.html"],
        "rule": ["rule", "gelu-tanh"],
        "test": ["test", "--rule", "gelu-tanh"],
    }
    return {name: key_paths(run_json(*args)) for name, args in commands.items()}


def folder_surface(folder):
    """The JSON and the Python results of the commands that write, run and unpack an export folder."""
    checkpoints.text_classifier(folder / "source")
    zipfile.ZipFile(ROOT / "tests/released/e2dcfa2/folder.zip").extractall(folder / "chat")
    pte, checks = folder / "out/model.pte", folder / "out/model.checks"
    commands = {
        "export": ["export", folder / "source", "-o", folder / "out", "--no-trial"],
        "run, a classifier": ["run", folder / "out", "--prompt", "Hello"],
        "run, a language model": ["run", folder / "chat", "--prompt", "Hello", "--max-new-tokens", 1],
        "run, a file": ["run", pte],
        "run, checks": ["run", pte, "--checks", checks],
        "extract": ["extract", pte, "-o", folder / "packages"],
    }
    keys = {name: key_paths(run_json(*args)) for name, args in commands.items()}
    results = {"run": engine.run(folder / "out", "Hello"), "run_checks": engine.run_checks(pte, checks)}
    return {"json": keys, "attributes": {name: _attributes(value) for name, value in results.items()}}
