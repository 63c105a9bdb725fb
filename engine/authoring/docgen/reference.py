"""`engine docs`: the reference pages, written from the loaded rules and the language itself."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

import torch

from engine import torch_internals
from engine.authoring.examples.builder import EXAMPLE_FUNCTIONS
from engine.backend.coreml.conversion.expressions import STOCK_FUNCTIONS
from engine.backend.coreml.conversion.functions import MIL_DECOMPOSITIONS, MIL_HELPERS
from engine.backend.coreml.facts import WholeProgram
from engine.backend.coreml.internals import environment
from engine.backend.coreml.passes.split_ops import SPANS, SPLIT_DECOMPOSITIONS, SPLIT_HELPERS
from engine.backend.coreml.vocabulary import LANGUAGE, MIL_OBJECTS, for_installed_libraries
from engine.backend.executorch import internals
from engine.graph import ops
from engine.graph.facts.functions import CALL_FUNCTIONS, GRAPH_FUNCTIONS
from engine.graph.facts.nodes import CALL_NAMES, GRAPH_NAMES, TARGET_NAMES
from engine.graph.facts.shape_functions import SHAPE_FUNCTIONS
from engine.graph.facts.vocabulary import GRAPH_OBJECTS, SUBJECT_NAMES
from engine.graph.rewriting.functions import REPLACE_DECOMPOSITIONS, REPLACE_HELPERS
from engine.language.expressions.functions import CONSTANTS, FUNCTIONS
from engine.language.expressions.vocabulary import Entry, Function
from engine.language.rules.compiled_rule import CompiledRule
from engine.language.rules.compiler import compile_rule
from engine.language.rules.rule_text import rule_fields
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS, in_range

_GENERATED = "<!-- Written by `engine docs`. Edit the rules, not this page. -->"
LIBRARIES_LINE = "Libraries: "


def reference_pages(rules: RuleSet) -> dict[str, str]:
    pages = {"rules": _rules_page(rules), "ops": _ops_page(rules), "language": _language_page(rules)}
    return {f"docs/reference/{name}.md": f"{_GENERATED}\n{text.rstrip()}\n" for name, text in pages.items()}


def is_for_other_libraries(saved: str, fresh: str) -> bool:
    """The list of ops comes from the installed libraries, so a page from other releases cannot be compared."""
    old, new = ([line for line in text.splitlines() if line.startswith(LIBRARIES_LINE)] for text in (saved, fresh))
    return bool(old) and old != new


def _escaped(text: str) -> str:
    """Escapes Markdown in a rule's prose, except in URLs and in code between backticks."""
    parts = re.split(r"(`[^`]*`|https://[\w./#%-]+)", " ".join(text.split()))
    return "".join(part if i % 2 else re.sub(r"([\\*_<\[\]&|`])", r"\\\1", part) for i, part in enumerate(parts))


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _rules_page(rules: RuleSet) -> str:
    blocks = [
        "# Rules",
        "`engine rule ID` prints one of these. A verdict marked (fix) has a conversion that `fix=True` turns on.",
    ]
    for file, group in itertools.groupby(rules, key=lambda rule: rule.document.name):
        blocks.append(f"## {_escaped(file)}")
        for rule in group:
            fields = [
                f"- **{_escaped(label)}**: {_code(text) if code else _escaped(text)}"
                for label, text, code in rule_fields(rule)
                if label != "file"
            ]
            blocks += [f"### {rule.id}", f"{_escaped(rule.spec.summary)}.", "\n".join(fields)]
    return "\n\n".join(blocks)


def _ops_page(rules: RuleSet) -> str:
    support = internals.libraries()
    packets = {name.split(".")[1] for name in torch_internals.registered_ops() if name.startswith("aten.")}
    overloads = [op for name in sorted(packets) for op in torch_internals.overloads("aten", name)]
    overloads += [
        op
        for name in sorted(torch_internals.registered_ops())
        if name.startswith(("dim_order_ops.", "quantized_decomposed.", "torchao.dequantize_affine"))
        and (op := ops.overload_named(name if name.count(".") == 2 else f"{name}.default"))
    ]
    compiled = [
        compile_rule(rule, rules, LANGUAGE)[0] for rule in for_installed_libraries(rules) if rule.spec.scope == "node"
    ]
    rows = []
    for op in overloads:
        is_core = torch.Tag.core in op.tags
        if is_core or support.has_converter(op):
            named = [rule for rule in compiled if rule.ops and rule.covers(str(op))]
            cells = [_support(op, [r for r in named if in_range(str(ios), r.rule.spec.applies.ios)]) for ios in TARGETS]
            links = ", ".join(f"[{rule.rule.id}](rules.md#{rule.rule.id})" for rule in named)
            rows.append([f"`{op}`", "core" * is_core, *cells, links])
    general = ", ".join(f"[{rule.rule.id}](rules.md#{rule.rule.id})" for rule in compiled if rule.ops is None)
    installed = environment(TARGETS[0], "fp16")
    versions = (
        f"torch {torch.__version__.split('+')[0]}, ExecuTorch {installed.executorch}, "
        f"coremltools {installed.coremltools}"
    )
    legend = (
        "Every Core ATen op and every op with a converter. **yes**: it stays in Core ML, "
        "repaired where a rule says so. "
        "**some**: a rule refuses or decomposes some calls. **pieces**: it is always decomposed. **CPU**: it is always "
        "left outside. **fix**: left outside unless `fix=True`."
    )
    also = (
        f"These rules see every op, and are not counted in the table: {general}. "
        "Nor are the boundary, partition and state rules."
    )
    table = _table(["op", "", *(f"iOS {ios}" for ios in TARGETS), "rules"], rows)
    return "\n\n".join(["# Op support", f"{LIBRARIES_LINE}{versions}.", legend, also, table])


def _support(op: object, rules: list[CompiledRule]) -> str:
    libraries = internals.libraries()
    refusing = [rule for rule in rules if rule.rule.spec.verdict in ("cpu", "decompose")]
    always = [rule for rule in refusing if _always_fires(rule, str(op))]
    converts = libraries.has_converter(op) or any(
        rule.rule.spec.verdict == "repair" and _always_fires(rule, str(op)) for rule in rules
    )
    if converts and not always:
        return "some" if refusing else "yes"
    if libraries.decomposes(op) and all(rule.rule.spec.verdict == "decompose" for rule in always):
        return "pieces"
    return "fix" if any(rule.rule.spec.has_fix for rule in refusing) else "CPU"


def _always_fires(rule: CompiledRule, op: str) -> bool:
    branches = [branch for branch in rule.branches if branch.ops is None or op in branch.ops]
    return (
        not rule.when
        and not rule.rule.spec.modules
        and not rule.has_patterns
        and any(not b.when or b.when.source.text == "True" for b in branches)
    )


def _entries(entries: Mapping[str, Entry]) -> str:
    return _table(
        ["name", "kind", "meaning"], ([f"`{name}`", entry.kind, entry.doc] for name, entry in entries.items())
    )


def _functions(functions: Mapping[str, Function]) -> str:
    return _table(["function", "gives"], ([f"`{function.signature}`", function.doc] for function in functions.values()))


def _helpers_and_decompositions(helpers: Mapping[str, Function], decompositions: Mapping[str, Function]) -> str:
    note = "Each of these is the algorithm of one bundled rule, or of a few related ones."
    return "\n\n".join(
        ["### General helpers", _functions(helpers), "### Decompositions", note, _functions(decompositions)]
    )


def _definition(value: list[str] | str) -> str:
    return _code(" ".join(value.split()) if isinstance(value, str) else ", ".join(value)).replace("|", "\\|")


def _language_page(rules: RuleSet) -> str:
    arguments = (
        "Each argument of the op is a name too, as its schema spells it; "
        "one that only some of a rule's ops have is None for the others."
    )
    sections = {
        "Names in every scope": _entries(TARGET_NAMES | {name: entry for name, (_, entry) in CONSTANTS.items()}),
        "Names in the scopes node and mil": f"{arguments}\n\n{_entries(CALL_NAMES)}",
        "Names in the scope node": _entries(GRAPH_NAMES),
        **{f"Names in the scope {scope}": _entries(names) for scope, names in SUBJECT_NAMES.items()},
        "Names in a guard on the whole program": _entries(WholeProgram.facts),
        **{f"Facts of a {kind}": _entries(facts) for kind, facts in (GRAPH_OBJECTS | MIL_OBJECTS).items()},
        "Functions": _functions(FUNCTIONS),
        "Functions on shapes": _functions(SHAPE_FUNCTIONS),
        "Functions over the graph": _functions(CALL_FUNCTIONS | GRAPH_FUNCTIONS),
        "Functions in convert": "Beside `mil.<op>(name=value, ...)`. A `replace` on MIL can call these too.\n\n"
        + _helpers_and_decompositions(STOCK_FUNCTIONS | MIL_HELPERS, MIL_DECOMPOSITIONS),
        "Functions in replace": "On torch's graph, beside `aten.<op>(...)` and `torchao.<op>(...)`.\n\n"
        + _helpers_and_decompositions(REPLACE_HELPERS, REPLACE_DECOMPOSITIONS),
        "Functions that split a MIL op": "In a `replace` on MIL. Its conditions can call those that give spans.\n\n"
        + _helpers_and_decompositions(SPANS | SPLIT_HELPERS, SPLIT_DECOMPOSITIONS),
        "Shared definitions": "Every rule file can name these, from `rules/definitions.yaml`:\n\n"
        + _table(["name", "stands for"], ([f"`{d.name}`", _definition(d.value)] for d in rules.definitions)),
        "Functions in examples": "Beside `aten.<op>(...)`:\n\n" + _functions(EXAMPLE_FUNCTIONS),
    }
    return "\n\n".join(["# Facts and functions", *(f"## {title}\n\n{text}" for title, text in sections.items())])
