"""A language model's folder, as `engine run` and an app use it."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import tokenizers
import torch
from executorch.exir import schema
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from typer.testing import CliRunner

import engine
from engine.backend.coreml.pte_files import instructions_of, read_pte
from engine.backend.coreml.specs import compute_units_of
from engine.cli import app
from engine.driver.export.inference.session import OpenedFolder
from engine.runtime.checks.file_format import read_checks
from engine.runtime.execution.native import NativeProgram
from engine.runtime.execution.pte import PteRunner
from tests.cli.support import ROOT, run, run_json
from tests.driver.export import checkpoints

pytestmark = pytest.mark.usefixtures("simulator")


def greedy(model, tokens, count, **settings):
    return model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=count, **settings)[
        0, len(tokens) :
    ].tolist()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("exports") / "my chat"
    model = checkpoints.language_model(source, sliding_window=6)
    larger = checkpoints.tokenizer(chat_template=checkpoints.TEMPLATE)
    larger.add_tokens(["<picture>"])  # As in Gemma 3 1B, the model has no logit for it.
    larger.save_pretrained(source)
    summary = run("export", source, "-o", folder, "--context", 24, "--chunk", 4).stdout
    return SimpleNamespace(model=model, tokenizer=checkpoints.tokenizer(), folder=folder, summary=summary)


def test_a_language_model(chat, tmp_path):
    for expected in ("MB in model.pte", "1 delegate", "predicted", "dB against the published model", "TextRunner"):
        assert expected in chat.summary
    assert "up to 4 tokens a call" in chat.summary
    assert f"engine run '{chat.folder}' --prompt" in chat.summary
    manifest = json.loads((chat.folder / "export.json").read_text())
    assert manifest["files"] == sorted(path.name for path in chat.folder.iterdir())
    assert {"model.pte", "tokenizer.json", "plan.json", "report.html", "model.checks"} < set(manifest["files"])
    assert [state["placement"] for state in run_json("check", chat.folder / "plan.json")["state"]] == ["cpu"] * 2
    replayed = run_json("run", chat.folder, "--checks", chat.folder / "model.checks")
    assert replayed["passed"] and replayed["same_file"]

    # The prompts are longer than the sliding window, and the second is split within a character.
    want = greedy(chat.model, chat.tokenizer("[Hello there]")["input_ids"], 8)
    answer = run_json("run", chat.folder, "--prompt", "Hello there", "--max-new-tokens", 8)
    assert (answer["tokens"], answer["text"]) == (want, chat.tokenizer.decode(want, skip_special_tokens=True))
    pieces = []
    answer = engine.run(chat.folder, "Grüße!", raw=True, stream=pieces.append)
    assert answer.tokens == greedy(chat.model, chat.tokenizer("Grüße!")["input_ids"], 15)
    assert len(pieces) > 1 and "".join(pieces) == answer.text and "context of 24 tokens is full" in answer.notes[0]
    streamed = run("run", chat.folder, "--prompt", "Grüße!", "--raw")
    assert streamed.stdout == f"{answer}\n" and "not a run on Apple hardware" in streamed.stderr

    for options, problem in [
        (["--prompt", "x" * 21], "the prompt has 24 tokens, and the context is 24"),
        (["--prompt", "x" * 100_000], "100,000 characters"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "\udcff"], "not valid UTF-8"),
        (["--prompt", "<picture>"], "no embedding for the prompt's token '<picture>'"),
        ([], "give it --prompt TEXT"),
        (["--prompt", "x", "--language", "de"], "--language does not apply to text-generation"),
        (["--prompt", "x", "--max-new-tokens", 0], "at least 1"),
        (["--prompt", "x", "--method", "forward"], "--method is for a .pte"),
    ]:
        assert problem in run("run", chat.folder, *options, status=2).stderr
    assert "--prompt is for a folder" in run("run", chat.folder / "model.pte", "--prompt", "x", status=2).stderr
    copy = shutil.copytree(chat.folder, tmp_path / "copy")
    (copy / "model.pte").write_bytes(b"cut")
    assert "not a readable .pte" in run("run", copy, "--prompt", "x", status=2).stderr
    (copy / "tokenizer.json").unlink()
    assert "has lost its tokenizer.json" in run("run", copy, "--prompt", "x", status=2).stderr


@pytest.mark.slow
def test_a_ranged_prompt_with_the_users_samples(tmp_path):
    model = checkpoints.language_model(tmp_path / "source", "gpt2", tie_word_embeddings=False)
    steps = []
    made = engine.export(
        tmp_path / "source",
        tmp_path / "out",
        context=16,
        prefill="ranged",
        trial=False,
        samples=["mine"],
        progress=steps.append,
    )
    assert "lowering to Core ML" in steps and made.neural_engine_share == {"forward": 0}
    (delegate,) = PteRunner(read_pte(tmp_path / "out/model.pte")).delegates["forward"].values()
    assert compute_units_of(delegate.compile_specs) == "cpu_and_gpu" and "state-with-range" not in str(made.plans[0])
    tokens = checkpoints.tokenizer()("mine")["input_ids"]
    assert read_checks(tmp_path / "out/model.checks").calls[0].inputs[0].tolist() == [tokens[:-1]]
    assert engine.run(tmp_path / "out", "mine", raw=True, max_new_tokens=5).tokens == greedy(model, tokens, 5)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_core_ml_sees_one_shape_and_the_cache_is_written_in_place(chat):
    runner = PteRunner(read_pte(chat.folder / "model.pte"))
    (delegate,), plan = runner.delegates["forward"].values(), runner.plans["forward"]
    assert all(type(size) is int for value in delegate.saved.function.inputs.values() for size in value.shape)
    assert [(each.in_coreml, each.value.dtype) for each in runner.state_values("forward")] == [(False, torch.half)] * 2
    names = [plan.operators[call.op_index].name for call in instructions_of(plan, schema.KernelCall)]
    # Nothing copies the cache back after the writes. The last op adds the missing logit.
    assert names[-3:-1] == ["aten::index_put_"] * 2 and {"aten::cos", "aten::sin"} < set(names)


def test_the_stock_runner_gives_the_same_text_and_fails_past_the_context(chat):
    runner, pieces = TextLLMRunner(str(chat.folder / "model.pte"), str(names_file(chat.folder))), []
    runner.generate("<s>Hello there", GenerationConfig(echo=False, max_new_tokens=6, temperature=0), pieces.append)
    assert chat.tokenizer.convert_tokens_to_ids(pieces) == greedy(
        chat.model, chat.tokenizer("Hello there").input_ids, 6
    )
    with pytest.raises(RuntimeError):
        runner.generate("x" * 8, GenerationConfig(max_new_tokens=1))


def test_the_runner_has_a_logit_for_each_token(chat):
    (logits,) = NativeProgram(read_pte(chat.folder / "model.pte"))("forward", torch.tensor([[9]]), torch.tensor([0]))
    assert logits.shape == (1, 264) and logits[0, :-1].isfinite().all() and logits[0, -1].isneginf()


def names_file(folder):
    settings = json.loads((folder / "tokenizer.json").read_bytes()) | {"decoder": None}
    (path := folder.with_suffix(".json")).write_text(json.dumps(settings))
    return path


def test_the_chat_in_the_docs_answers_as_run_does(chat, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/apps.md").read_text(), re.DOTALL)
    exec(code, names := {})
    in_an_app, texts = names["Chat"](chat.folder, tmp_path / "names.json"), []
    for text in ("é", "Go"):
        want, shown = engine.run(chat.folder, messages=turns(*texts, text), max_new_tokens=3), []
        assert in_an_app.answer(text, shown.append, most=3) == want.text and want.text.startswith(shown[-1])
        assert in_an_app.cached[-2:] == want.tokens[:2]
        texts += [text, want.text]


def test_messages(chat, tmp_path):
    want = greedy(chat.model, chat.tokenizer("[Hi]No[Go]").input_ids, 4)
    assert engine.run(chat.folder, messages=turns("Hi", "No", "Go"), max_new_tokens=4).tokens == want
    (path := tmp_path / "turns.json").write_text(json.dumps(turns("Hi", "No", "Go")), "utf-16")
    assert run_json("run", chat.folder, "--messages", path, "--max-new-tokens", 4)["tokens"] == want
    assert "leave out --prompt" in run("run", chat.folder, "--messages", path, "--prompt", "x", status=2).stderr
    for content, problem in [("[", "is not JSON"), ("[]", "at least one turn"), ('[{"role": "user"}]', "turn 1 of")]:
        path.write_text(content)
        assert problem in run("run", chat.folder, "--messages", path, status=2).stderr


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_chat_keeps_its_cache(chat, monkeypatch, recurrent):
    starts, call, opened = [], OpenedFolder.call, OpenedFolder.__init__

    def open_as(folder, path, manifest, trusted):
        opened(folder, path, manifest.model_copy(update={"recurrent": recurrent}), trusted)

    monkeypatch.setattr(OpenedFolder, "__init__", open_as)
    monkeypatch.setattr(OpenedFolder, "call", lambda *given: starts.append(int(given[-1][0])) or call(*given))
    options = ["run", str(chat.folder), "--chat", "--max-new-tokens", "1", "--format", "json"]
    result = CliRunner().invoke(app, options, input="Hi\n\nGo\r\n/reset\nHo\n", catch_exceptions=False)
    first, second, third = map(json.loads, result.stdout.splitlines())
    # The last turn shares "<s>[H" with the text before it. Only attention can go back to there.
    assert starts[:3] == [0, 4, 5] and starts[-2:] == ([0, 4] if recurrent else [starts[-2], 3])
    assert "not valid UTF-8" in CliRunner().invoke(app, options, input=b"\xff\n").stderr
    assert second["tokens"] == greedy(chat.model, chat.tokenizer(f"[Hi]{first['text']}[Go]").input_ids, 1)
    assert third["tokens"] == greedy(chat.model, chat.tokenizer("[Ho]").input_ids, 1)


def test_generation_settings_are_followed_or_named(chat, tmp_path):
    folder, tokens = shutil.copytree(chat.folder, tmp_path / "copy"), chat.tokenizer("[aaa]").input_ids
    settings = {"repetition_penalty": 0.2, "do_sample": True, "top_k": 1, "num_beams": 3, "max_new_tokens": 5}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    answer = engine.run(folder, "aaa")
    assert answer.tokens == greedy(chat.model, tokens, 5, repetition_penalty=0.2) != greedy(chat.model, tokens, 5)
    assert "num_beams 3" in answer.notes[0] and "do_sample" in answer.notes[1]
    assert engine.run(folder, "aaa", temperature=50).tokens == answer.tokens
    torch.manual_seed(0)
    assert engine.run(chat.folder, "aaa", temperature=50, max_new_tokens=1).tokens != greedy(chat.model, tokens, 1)


@pytest.mark.slow
def test_convolutions_experts_and_a_tokenizer_that_the_runner_lacks(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = checkpoints.language_model(tmp_path, "lfm2_moe", **layers, **experts, tie_word_embeddings=False)
    tokenizer = checkpoints.tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFKD()
    tokenizer.save_pretrained(tmp_path)
    made = engine.export(tmp_path, tmp_path / "out", context=24, chunk=4, trial=False)
    assert made.manifest.recurrent and made.manifest.tokenizer_problem in str(made) and "TextRunner" not in str(made)
    assert engine.run(made.folder, "Café", raw=True, max_new_tokens=4).tokens == greedy(
        model, tokenizer("Café").input_ids, 4
    )
