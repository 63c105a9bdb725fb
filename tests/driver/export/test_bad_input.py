"""What `engine export` refuses, and what it does to a folder that exists."""

import http.server
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from engine import EngineError
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.folder import new_folder
from engine.driver.export.manifest import Manifest, read_manifest
from tests.cli.support import run
from tests.driver.export import checkpoints


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    checkpoints.language_model(folder := tmp_path_factory.mktemp("source"), max_position_embeddings=64)
    return folder


@pytest.fixture
def refused(tmp_path):
    def export(*arguments):
        message = run("export", *arguments, "-o", tmp_path / "out", status=2).stderr
        assert not (tmp_path / "out").exists()
        return message

    return export


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--task", "text-generaton"], "did you mean 'text-generation'"),
        (["--task", "image-classification"], "has no model for image-classification; --task may be"),
        (["--task", "text-classification"], "is a MistralForCausalLM, so it was not trained for text-classification"),
        (["--task", "depth-estimation"], "use `engine lower`"),
        (["--min-db", "nan"], "--min-db is a finite number"),
        (["--context", 65], "takes at most 64 tokens"),
        (["--context", 0], "--context is from 4"),
        (["--shapes", "tokens=1x2,1x4"], "--shapes does not apply to text-generation"),
    ],
)
def test_options_that_do_not_fit(source, refused, options, problem):
    assert problem in refused(source, *options)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot load the config.json"),
        ("model.safetensors", None, "cannot load the weights"),
        ("model.safetensors", "version https://git-lfs", "cannot load the weights"),
        ("tokenizer*.json", None, "tokenizer"),
    ],
)
def test_a_damaged_checkpoint(source, refused, tmp_path, name, content, problem):
    for path in shutil.copytree(source, tmp_path / "copy").glob(name):
        path.unlink() if content is None else path.write_text(content)
    assert problem in refused(tmp_path / "copy")


def test_an_unsupported_task(refused, tmp_path):
    config = transformers.BertConfig(**checkpoints.ENCODER)
    checkpoints.saved(tmp_path / "tagger", transformers.AutoModelForTokenClassification, config)
    message = refused(tmp_path / "tagger", "--task", "text-classification")
    assert "--task may be token-classification or sentence-embeddings," in message
    checkpoints.saved(tmp_path / "filler", transformers.AutoModelForMaskedLM, config, checkpoints.tokenizer())
    message = refused(tmp_path / "filler")
    assert "whose task is not supported; --task may be sentence-embeddings," in message and "`engine lower`" in message
    config.architectures = None
    config.save_pretrained(tmp_path / "filler")
    assert "so the results would be random" in refused(tmp_path / "filler", "--task", "question-answering")


def test_a_missing_extra(source, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'coreml-rules[export]'" in refused(source)


def test_a_checkpoints_code_runs_only_when_asked(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (own := tmp_path / "own").mkdir()
    (own / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Own"}}))
    (own / "code.py").write_text(
        f"import transformers\nopen({str(own / 'ran')!r}, 'w').close()\nclass Own(transformers.PreTrainedConfig): pass"
    )
    assert "pass --trust-remote-code" in refused(own) and not (own / "ran").exists()
    Checkpoint(own, trust_remote_code=True)
    assert (own / "ran").exists()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_names_that_the_hub_does_not_give(refused, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert "is gated: accept its terms" in refused("owner/gated")
        assert "was not found" in refused("owner/unknown")
        server.shutdown()
    assert "the hub cannot be reached" in refused("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refused("owner/model")
    assert "there is no folder ./no/such/folder" in refused("./no/such/folder")


def test_a_place_that_is_not_ours_is_left_alone(source, tmp_path):
    (tmp_path / "export.json").write_text('{"format": 1, "files": ["export.json"]}')
    assert "It is left as it is" in run("export", source, "-o", tmp_path, status=2).stderr
    assert "It is left as it is" in run("export", source, "-o", source, status=2).stderr
    assert "it is a file" in run("export", source, "-o", tmp_path / "export.json", status=2).stderr
    assert "there is no folder" in run("export", source, "-o", tmp_path / "a/b", status=2).stderr


def test_an_earlier_export_is_replaced_whole_and_the_users_files_stay(tmp_path, monkeypatch):
    def write(name, error=None):
        with new_folder(tmp_path / "out", Manifest.model_validate_json(FORMAT_1)) as new:
            (new / name).write_text("ours")
            if error:
                raise error

    def content():
        return {str(p.relative_to(tmp_path)): p.read_text()[:4] for p in tmp_path.rglob("*.txt")}

    write("first.txt")
    (tmp_path / "out/notes").mkdir()
    for name in ("notes/a.txt", "b.txt"):
        (tmp_path / "out" / name).write_text("mine")
    before = content()
    with pytest.raises(KeyboardInterrupt):
        write("second.txt", KeyboardInterrupt)
    with pytest.raises(EngineError, match=r"would replace b\.txt, which is not ours"):
        write("b.txt")
    assert content() == before

    def interrupted(source, target, replace=Path.replace):
        replace(source, target)
        if target == tmp_path / "out/second.txt":
            assert "was stopped while" in run("run", tmp_path / "out", "--prompt", "x", status=2).stderr
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        write("second.txt")
    assert content() == before and read_manifest(tmp_path / "out").files == ["export.json", "first.txt"]
    with (tmp_path / "out/b.txt").open("w") as log:
        write("second.txt")
        log.write("late")
    assert content() == {"out/second.txt": "ours", "out/notes/a.txt": "mine", "out/b.txt": "late"}


# As the first release with `engine export` wrote it. Never change it.
FORMAT_1 = """{"format": 1, "made_by": "coreml-rules", "task": "text-classification", "source": "owner/model",
"files": ["export.json", "model.pte"], "context": 64, "prefill": null, "inputs": ["input_ids", "attention_mask"],
"lengths": [16, 64], "pad_id": 1, "prefix": "", "lowercase": false, "labels": ["no", "yes"], "scores": "softmax"}"""


def test_the_manifests_format(tmp_path):
    (tmp_path / "export.json").write_text(FORMAT_1)
    assert json.loads(FORMAT_1).items() <= read_manifest(tmp_path).model_dump().items()
    for content, problem in [
        (FORMAT_1.replace('"format": 1', '"format": 2'), "upgrade coreml-rules"),
        (FORMAT_1.replace("[16, 64]", "[]"), "needs `lengths`"),
        (FORMAT_1[:40], "is damaged"),
        (FORMAT_1.replace('"export.json", "model.pte"', ""), "`files` does not list export.json"),
        (FORMAT_1.replace("attention_mask", "mask"), "`inputs` has 'mask'"),
        (read_manifest(tmp_path).to_bytes().decode().replace('"pad_id": 1', '"pad_id": 2'), "was edited"),
    ]:
        (tmp_path / "export.json").write_text(content)
        assert problem in run("run", tmp_path, "--prompt", "x", status=2).stderr
