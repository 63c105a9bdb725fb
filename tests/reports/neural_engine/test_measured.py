import json
import re

import pytest
import yaml

import engine
from tests.cli.support import ROOT, run, run_json
from tools.m4 import models

ANALYTICS = ROOT / "tools/m4/analytics.mil"
PRIVATE = {"serialNumber": "SERIAL123", "deviceID": "0000-DEVICE", "displayName": "Owner's phone"}


@pytest.fixture(scope="module")
def gather(tmp_path_factory):
    """The model that the sample of analytics.mil is about."""
    path = tmp_path_factory.mktemp("package") / "gather.mlpackage"
    models.convert(*models.MODELS["gather_w"]).save(str(path))
    (op,) = engine.neural_engine(path).prediction.ops
    # coremltools counts its names through the process.
    return path, ANALYTICS.read_text().replace("gather_0", op.name)


def xcode_report(folder, lowered, refused, product="iPhone 15 Pro", **keys):
    """As Xcode lays one out, with made-up answers."""

    def entry(op):
        devices = ["cpu"] + ["neuralEngine"] * (op["op"] not in refused)
        supported = [{"deviceType": {device: {}}} for device in devices]
        usage = {"supported": supported, "preferred": supported[-1]}
        return {"operatorName": f"ios18.{op['op']}", "outputs": [{"name": op["name"]}], "deviceUsage": usage}

    (delegate,) = run_json("ane", lowered / "plan.json")["delegates"]
    operations = [{"operatorName": "const", "outputs": [{"name": "weight"}]}, *map(entry, delegate["ops"])]
    structure = {"program": {"_0": {"functions": {"main": {"block": {"operations": operations}}}}}}
    device = PRIVATE | {"modelName": product, "osNameAndVersionWithoutBuildNumber": "iOS 18.1"}
    path = folder / "model-Owner's phone.mlperf"
    path.mkdir()
    report = {"deviceInfo": device, "deviceResults": {"modelStructure": structure}, **keys}
    (path / "report.json").write_text(json.dumps(report), encoding="utf-8-sig")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("encoding", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_m4s_analytics_agree_with_its_rules(gather, tmp_path, encoding):
    (tmp_path / "analytics.mil").write_text(gather[1], encoding[0], newline=encoding[1])
    answer = run_json("ane", gather[0], "--measured", tmp_path, "--chip", "M4")
    assert answer["delegates"][0]["ops"][0]["measured"] == {"supported": True, "device": "cpu", "refusal": None}
    assert (answer["measured"][0]["disagreements"], answer["drafts"]) == ([], [])


def test_core_mls_refusal_stays_text(gather, rule_file):
    said = r"No \"{x.rank}\" here)[\\" + "\x1b[2J"
    refused = gather[1].replace(
        '"ane"]), EstimatedRuntime = dict<string, fp64>({{"ane", 0.00', '"unsupported"]), X = ('
    )
    message = f'ValidationMessage = dict<string, string>({{{{"ane", "{said}"}}}}), milId = uint64(1)'
    report = rule_file(refused.replace("milId = uint64(1)", message), "analytics.mil")
    found = engine.neural_engine(gather[0], measured=report, chip="M4")
    assert r'Core ML says: No "{x.rank}" here)[\\x1b[2J' in str(found)
    (op,) = engine.neural_engine(gather[0], rules=rule_file(found.draft_rules()), chip="M4").prediction.ops
    assert (op.status, op.findings[0].reason) == ("not eligible", "this gather was not supported on an M4")


def test_drafts_from_xcodes_report_settle_its_disagreements_on_that_chip_alone(lowered, tmp_path):
    report, drafts = xcode_report(tmp_path, lowered, refused=["relu", "cumsum"]), tmp_path / "drafts.yaml"
    text = run("ane", lowered / "plan.json", "--measured", report, "--draft-rules", drafts).stdout
    assert re.search(r"model.py:9 +ane \(1\), cpu \(1\) +ane \(2\) +relu", text)
    before = run_json("ane", lowered / "plan.json", "--measured", report)
    wrong = {each["op"]: each["about"] for each in before["measured"][0]["disagreements"] if each["about"] != "device"}
    assert wrong == {"relu": "support", "sin": "no evidence", "gather": "support"}
    for word in PRIVATE.values():
        assert word not in text + json.dumps(before) + drafts.read_text()
    for rule in yaml.safe_load(drafts.read_text())["rules"]:
        assert (rule["applies"], rule["evidence"][0]["grade"]) == ({"chip": "A17", "os": "18"}, "measured")

    after = run_json("ane", lowered / "model.pte", "--measured", report, "--rules", drafts)
    assert after["drafts"] == [] and {each["about"] for each in after["measured"][0]["disagreements"]} <= {"device"}
    assert "measured-" not in run("ane", lowered / "model.pte", "--rules", drafts, "--chip", "A16").stdout
    assert "exists" in run("ane", lowered / "plan.json", "--measured", report, "--draft-rules", drafts, status=2).stderr


@pytest.mark.parametrize(
    ("keys", "note", "drafted"),
    [({"computeUnit": 0}, "compute units exclude", False), ({"product": "MacBook Pro"}, "Give --chip", True)],
)
def test_a_report_that_shows_less_says_so(lowered, tmp_path, keys, note, drafted):
    answer = run_json("ane", lowered / "plan.json", "--measured", xcode_report(tmp_path, lowered, ["conv"], **keys))
    assert note in answer["notes"][0] and bool(answer["drafts"]) is drafted


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("analytics.mil", ANALYTICS.read_bytes(), "is not a report on this model"),
        ("analytics.mil", ANALYTICS.read_bytes()[:2300], "cut short"),
        ("analytics.mil", ANALYTICS.read_text().encode("utf-16"), "not UTF-8"),
        ("model.mil", b"program(1.3)\n{\n}\n", "gives no op a device"),
        ("report.json", b'{"deviceResults": ', "is not JSON"),
        ("report.json", b'{"deviceResults": {}}', "deviceResults.modelStructure.program._0.functions is missing"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_report_on_the_model_is_refused(lowered, rule_file, name, content, problem):
    assert problem in run("ane", lowered / "plan.json", "--measured", rule_file(content, name), status=2).stderr


def test_a_report_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "analytics.mil").open("wb") as file:
        file.truncate(200_000_001)
    assert "200,000,000 bytes" in run("ane", "gone.pte", "--measured", tmp_path, status=2).stderr
