"""The package's public functions."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from engine.backend.coreml import specs
from engine.backend.coreml.extraction import extract_models
from engine.backend.coreml.pte_files import PteSource, read_pte
from engine.backend.coreml.vocabulary import check_rules
from engine.backend.executorch.samples import listed, read_samples
from engine.backend.executorch.settings import Settings
from engine.driver.export.inference.answer import Question, TaskAnswer
from engine.driver.export.inference.run import ask
from engine.driver.export.request import request_export
from engine.driver.export.result import Export
from engine.driver.pipeline.lowering import Lowering, stock_partitioner
from engine.driver.pipeline.models import as_methods, load_model, original_methods
from engine.driver.pipeline.node_answers import answer_by_forecast, answer_by_lowering
from engine.driver.pipeline.partitioner import RulesPartitioner
from engine.errors import EngineError
from engine.graph import ops
from engine.language.rules.devices import Device
from engine.language.rules.loader import Rules, read_rules
from engine.language.rules.ruleset import RuleSet
from engine.numerics.interpreter.fixed_point import exact_in_float16
from engine.numerics.tolerance import Tolerance
from engine.reports.explanation.explanation_text import describe_node, describe_pieces
from engine.reports.neural_engine.device_reports import read_report
from engine.reports.neural_engine.op_support import judge_file
from engine.reports.neural_engine.result import NeuralEngineAnswer, answer_for
from engine.reports.neural_engine.source_lines import take_lines
from engine.reports.saved_plan import read_saved_plan
from engine.runtime.checks.bundled_program import require_bundlable
from engine.runtime.checks.file_format import read_checks
from engine.runtime.checks.replay import replay_checks
from engine.runtime.checks.result import ChecksResult
from engine.runtime.checks.writer import save_check_files
from engine.runtime.execution.interpreted_file import InterpretedProgram
from engine.runtime.verification.compression.limits import LossOptions
from engine.runtime.verification.result import Verification
from engine.runtime.verification.verifier import verify_shipped

PathLike = str | os.PathLike[str]
_PATHS = (str, os.PathLike)


def load_rules(rules: Rules = "ios18") -> RuleSet:
    """Reads and checks a path, a bundled pack's name, or a list of them. RuleError gives the place of a mistake."""
    return check_rules(read_rules(rules))


class Explanation(str):
    """The text of `engine explain`, with the same facts as data in `to_dict()`."""

    data: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.data


def _explanation(text: str, data: dict[str, Any]) -> Explanation:
    explanation = Explanation(text)
    explanation.data = data
    return explanation


def explain(
    node: torch.fx.Node,
    rules: Rules = None,
    *,
    program: Any = None,
    precision: str = "fp16",
    fix: bool | Collection[str] = False,
    ignore: Collection[str] = (),
    chip: str | None = None,
    os: str | None = None,
    unfolded: bool = False,
) -> Explanation:
    """Why a node of an exported or an edge graph lands where it does.

    With `program`, the program is lowered and the answer is exact. Without it, weights and state are unknown, so the
    answer is a forecast. With `unfolded`, the text has every MIL op and every rule that did not fire, as under `--all`.
    """
    if not isinstance(node, torch.fx.Node):
        raise EngineError(f"explain takes a torch.fx.Node, not a {type(node).__name__}")
    if node.op in ("placeholder", "get_attr", "output"):
        role = "gathers the program's outputs" if node.op == "output" else "is an input or a weight"
        return _explanation(
            f"{node.name} {role}, not an op: explain the nodes next to it", {"name": node.name, "findings": []}
        )
    given = specs.specs_for(precision)
    partitioner = RulesPartitioner(rules, fix=fix, ignore=ignore, chip=chip, os=os, compile_specs=given)
    if node.target is operator.getitem and isinstance(node.args[0].meta.get("val"), list | tuple):
        node = node.args[0]
    answer = answer_by_lowering(node, program, partitioner) if program else answer_by_forecast(node, partitioner)
    if answer.explanation is None:
        op = ops.name_of(node.target)
        text = f"{node.name} ({op}) runs nowhere: it is removed, or becomes part of another op, before partitioning"
        return _explanation(text, {"name": node.name, "op": op, "placement": None, "findings": []})
    if answer.pieces is None:
        return _explanation(describe_node(answer.explanation, unfolded), answer.explanation.to_dict())
    data = answer.explanation.to_dict() | {"pieces": [piece.to_dict() for piece in answer.pieces]}
    return _explanation(describe_pieces(answer.explanation, answer.pieces, unfolded), data)


def verify(
    model: Any,
    example_inputs: Any = None,
    *,
    rules: Rules = None,
    precision: str | None = None,
    stock: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    samples: Iterable[Any] | None = None,
    lowered: Any = None,
    original: Any = None,
    min_db: float | None = None,
    max_kl: float | None = None,
    **options: Any,
) -> Verification:
    """Lowers a model, interprets the converted program and compares it with eager. Nothing runs on Apple hardware.

    model: an ExportedProgram, a dict of methods, a module with `example_inputs`, or a command's MODEL.
    samples: calls to run in order, with state carried along. Without them, the example inputs.
    lowered: a finished .pte or an edge program, to check in place of a new lowering.
    original: the float model that a compressed one came from, to measure the loss against.
    min_db, max_kl: fail if compression leaves a lower signal to noise, or a higher KL divergence.
    options: the keywords of RulesPartitioner. With `stock`, ExecuTorch's own partitioner is used at the rules' target.
    """
    programs, calls = _programs(model, example_inputs), listed(samples)
    read_samples(calls or [], programs)  # Reports a mistake in the samples before the slow lowering.
    loss = LossOptions(None if original is None else original_methods(original, programs), min_db, max_kl)
    if lowered is not None:
        _refuse_unused({"rules": rules, "precision": precision, "stock": stock or None, **options}, "`lowered`")
        return verify_shipped(programs, lowered, atol, rtol, calls, loss)
    given = options.pop("compile_specs", None) or specs.specs_for(precision or "fp16")
    if precision and precision != specs.precision_of(given):
        raise EngineError(f"two precisions: {precision}, and {specs.precision_of(given)} in compile_specs")
    ours = RulesPartitioner(rules, compile_specs=given, samples=calls, **options)
    lowering = Lowering(programs, stock_partitioner(ours) if stock else ours)
    return lowering.verify(Tolerance(specs.precision_of(given), atol, rtol), calls, loss)


def neural_engine(
    model: Any,
    example_inputs: Any = None,
    *,
    rules: Rules = None,
    chip: str | None = None,
    os: str | None = None,
    measured: PathLike | Iterable[PathLike] = (),
    plan: PathLike | None = None,
    **options: Any,
) -> NeuralEngineAnswer:
    """The answer of `engine ane`. It is a prediction: nothing runs on Apple hardware.

    model: what `verify` takes, or the path of a .pte, an .mlpackage or a saved plan.
    measured: the path of a device's analytics.mil, Xcode's performance report or a compute plan, or several.
    plan: the saved plan of a .pte, for its source lines.
    options: the keywords of RulesPartitioner. A finished file takes only `ignore`.
    """
    device, suffix = Device.named(chip, os), Path(model).suffix.lower() if isinstance(model, _PATHS) else None
    reports = [read_report(Path(path)) for path in ([measured] if isinstance(measured, _PATHS) else measured)]
    if suffix in (".pte", ".mlpackage"):
        settings = Settings(rules, ignore=options.pop("ignore", ()))
        _refuse_unused(options, model)
        judged = judge_file(Path(model), settings)
        if plan:
            take_lines(judged, read_saved_plan(Path(plan)).neural_engine(), str(plan))
    elif plan:
        raise EngineError("`plan` gives source lines to a .pte or an .mlpackage, and this model has its own")
    elif suffix == ".json":
        _refuse_unused({"rules": rules, **options}, model)
        judged = read_saved_plan(Path(model)).neural_engine()
    else:
        partitioner = RulesPartitioner(rules, chip=chip, os=os, **options)
        judged = Lowering(_programs(model, example_inputs), partitioner).answers("the model", {}).neural_engine()
    return answer_for(judged, device, reports)


def _programs(model: Any, example_inputs: Any) -> dict[str, Any]:
    if isinstance(model, _PATHS):
        return load_model(model)
    return as_methods(model if example_inputs is None else (model, example_inputs))


def _refuse_unused(chosen: dict[str, Any], lowered: Any) -> None:
    if unused := [name for name, value in chosen.items() if value is not None]:
        raise EngineError(f"{unused[0]} decides how to lower, and {lowered} is lowered already; leave it out")


def interpret(pte: str | os.PathLike[str] | bytes, *, neural_engine: bool = False) -> Callable[..., list[Any]]:
    """Loads a .pte into the reference interpreter, to be called as `(method, *inputs)` for a list of outputs.

    Buffers and state are carried from call to call. A call that ExecuTorch's runtime would refuse raises EngineError.
    It needs no compiler, and is not a run on Apple hardware.

    neural_engine: simulates the Neural Engine's fixed-point sums in every float16 linear layer, matrix product,
        convolution and attention. That takes about a second for 100 million multiply-adds. Its activation tables are
        not simulated.
    """
    return InterpretedProgram(read_pte(pte), exact_in_float16 if neural_engine else None)


def save_checks(
    model: Any,
    example_inputs: Any = None,
    *,
    lowered: PteSource,
    checks: PathLike | None = None,
    bundled: PathLike | None = None,
    samples: Iterable[Any] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Saves the calls that `verify` makes, with eager's results, so that a .pte can be checked without the model.

    model, samples, atol, rtol: as for `verify`.
    lowered: the path or the bytes of the model's .pte.
    checks: the path of the checks file to write, for `run_checks`.
    bundled: the path of the ExecuTorch bundled program to write, for a phone.
    """
    paths = [Path(path) if path else None for path in (checks, bundled)]
    if not any(paths):
        raise EngineError("save_checks needs a path to write: give `checks`, `bundled` or both")
    named = [Path(path).resolve() for path in (lowered, checks, bundled) if isinstance(path, _PATHS)]
    if len(set(named)) < len(named):
        raise EngineError("`lowered`, `checks` and `bundled` must be different files")
    programs = _programs(model, example_inputs)
    if bundled:
        require_bundlable(programs)
    save_check_files(programs, lowered, paths[0], paths[1], listed(samples), atol, rtol)


def run_checks(
    pte: PteSource, checks: PathLike, *, atol: float | None = None, rtol: float | None = None
) -> ChecksResult:
    """Replays a checks file on ExecuTorch's runtime: with real Core ML on a Mac, and through `simulate` elsewhere.

    atol, rtol: replace the saved tolerances of floats.
    """
    return replay_checks(read_pte(pte), read_checks(Path(checks)), atol, rtol)


def extract(pte: PteSource, folder: PathLike) -> list[Path]:
    """Saves each Core ML delegate of a .pte into `folder` as METHOD_N.mlpackage, and returns the paths."""
    return [model.path for model in extract_models(read_pte(pte), Path(folder))]


def export(
    source: PathLike,
    folder: PathLike,
    *,
    task: str | None = None,
    context: int | None = None,
    prefill: str | None = None,
    chunk: int | None = None,
    min_db: float | None = None,
    max_kl: float | None = None,
    trust_remote_code: bool = False,
    rules: Rules = None,
    samples: Iterable[Any] | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Export:
    """Turns a transformers checkpoint into a verified folder for ExecuTorch's runners, as `engine export` does.

    source: a model's name on the Hugging Face hub, or a checkpoint's folder.
    prefill: how a language model takes its prompt, "chunked" (the default), "token" or "ranged".
    chunk: the most tokens in one call of a chunked model. The default is 32.
    min_db, max_kl: as for `verify`, on inputs that were not samples.
    samples: texts, the paths of sounds or pictures, or calls. They replace the task's own.
    progress: is called with the name of each step.
    options: `precision`, `compute_units`, `shapes`, `fallback`, and the keywords of RulesPartitioner. `fix` is on.
    """
    options = {"fix": True, **options}
    return request_export(
        source,
        Path(folder),
        task=task,
        context=context,
        prefill=prefill,
        chunk=chunk,
        min_db=min_db,
        max_kl=max_kl,
        trust_remote_code=trust_remote_code,
        rules=rules,
        options=options | {"samples": listed(samples)},
        recorded_options={name: value for name, value in options.items() if isinstance(value, str | int)},
        step=progress or (lambda text: None),
    )


def run(
    folder: PathLike,
    prompt: str | None = None,
    *,
    messages: list[dict[str, Any]] | None = None,
    input: PathLike | None = None,
    pair: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    raw: bool = False,
    language: str | None = None,
    source_language: str | None = None,
    threshold: float | None = None,
    trust_remote_code: bool = False,
    stream: Callable[[str], None] | None = None,
) -> TaskAnswer:
    """Runs a folder that `export` wrote, as `engine run` does: with real Core ML on a Mac, and simulated elsewhere.

    messages: a conversation in place of `prompt`, as transformers takes it: each turn has a role and a content.
    stream: is called with each new piece of the text.
    """
    file = None if input is None else Path(input)
    question = Question(
        prompt, file, pair, max_new_tokens, temperature, raw or None, language, source_language, threshold, messages
    )
    return ask(Path(folder), question, trust_remote_code, stream or (lambda piece: None))
