"""The result of `engine ane`: the prediction, differences between chips, and device reports. Imports no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.graph.planning.draft_file import rule_file_text
from engine.language.rules.devices import OLDEST, Device
from engine.reports.neural_engine.chip_differences import OtherChips, other_chips
from engine.reports.neural_engine.compute_plans import ComputePlan, PlanComparison, compare_plan
from engine.reports.neural_engine.device_comparison import DeviceComparison, attach, compare
from engine.reports.neural_engine.device_report_text import describe_comparison, describe_drafts
from engine.reports.neural_engine.device_reports import DeviceReport
from engine.reports.neural_engine.draft_rules import draft_rules
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.neural_engine.outlook import outlook_of
from engine.reports.neural_engine.prediction import predict
from engine.reports.neural_engine.prediction_text import describe_eligibility
from engine.terminal import plain


@dataclass
class NeuralEngineAnswer:
    prediction: Eligibility
    other_chips: list[OtherChips] = field(default_factory=list)
    measured: list[DeviceComparison] = field(default_factory=list)
    drafts: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compute_plans: list[PlanComparison] = field(default_factory=list)

    def draft_rules(self) -> str:
        """Returns a rule file with a draft for each op whose support on a device differed from the prediction."""
        return rule_file_text(self.drafts)

    def to_dict(self) -> dict[str, Any]:
        keys = ("other_chips", "measured", "compute_plans")
        listed = {key: [dataclasses.asdict(each) for each in getattr(self, key)] for key in keys}
        return self.prediction.to_dict() | listed | {"drafts": self.drafts, "notes": self.notes}

    def summary(self) -> str:
        """The lines that `engine lower` prints: each method's predicted share, and what would raise it most."""
        methods, lines = self.prediction.by_method(), []
        for method, own in methods.items():
            if outlook := outlook_of(own):
                lines.append(f"{method}: " * (len(methods) > 1) + "\n".join(outlook.lines()))
        return plain("\n".join(lines)) or self.describe()

    def describe(self, every_op: bool = False, drafts: bool = True) -> str:
        measured = [block for each in self.measured for block in describe_comparison(each, self.prediction)]
        measured += map(str, self.compute_plans)
        measured += [describe_drafts(self.drafts)] if drafts and self.drafts else []
        return describe_eligibility(self.prediction, every_op, self.other_chips, measured, self.notes)

    def __str__(self) -> str:
        return self.describe()


def answer_for(
    eligibility: Eligibility, asked: Device = OLDEST, given: Sequence[DeviceReport | ComputePlan] = ()
) -> NeuralEngineAnswer:
    """Predicts for the requested device, else that of the first report, else that of `eligibility`."""
    if not eligibility.is_estimated and asked == OLDEST and not given:
        return NeuralEngineAnswer(
            eligibility, notes=["This plan holds no estimates of devices; save it again for those."]
        )
    reports = [report for report in given if isinstance(report, DeviceReport)]
    device = _merge_devices(asked, *(report.device for report in reports), Device(eligibility.chip, eligibility.os))
    found = NeuralEngineAnswer(predict(eligibility, device))
    found.other_chips = [] if device.chip else other_chips(found.prediction)
    for report in reports:
        _add_report(found, report, _merge_devices(report.device, device))
    for plan in (each for each in given if isinstance(each, ComputePlan)):
        found.compute_plans += compare_plan(plan, found.prediction)
        found.notes.append("A compute plan only counts ops and does not name them, so no rule is drafted from it.")
    found.drafts = list({draft["id"]: draft for draft in found.drafts}.values())
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _merge_devices(*devices: Device) -> Device:
    """Merges devices, taking the first chip and the first OS that are set."""
    return Device(*(next(filter(None, (getattr(each, key) for each in devices)), None) for key in ("chip", "os")))


def _add_report(found: NeuralEngineAnswer, report: DeviceReport, device: Device) -> None:
    """Adds a report's comparison, draft rules and notes to `found`. `device` is the one that made the report."""
    if device.chip != found.prediction.chip:
        found.notes.append(f"A report is from an {device.chip}, and the prediction is for an {found.prediction.chip}.")
    for delegate, missing, ambiguous in attach(report, found.prediction):
        found.measured.append(compare(dataclasses.replace(report, device=device), delegate, missing))
        place = f"{delegate.method}, delegate {delegate.delegate}"
        if ambiguous:
            found.notes.append(f"A report fits several delegates equally; it is shown on the first: {place}.")
        if not report.had_neural_engine or delegate.bars_neural_engine:
            whose = "report's" if not report.had_neural_engine else "file's"
            found.notes.append(f"No rule is drafted for {place}: the {whose} compute units exclude the Neural Engine.")
            continue
        (on_its_device,) = predict(Eligibility([delegate]), device, ranked=False).delegates
        drafts = list(draft_rules(on_its_device, report.kind, device))
        found.drafts += [draft for draft in drafts if isinstance(draft, dict)]
        found.notes += [why_not for why_not in drafts if isinstance(why_not, str)]
    if found.drafts and not device.chip:
        found.notes.append("The report does not name its chip. Give --chip, or drafts will apply to every chip.")
