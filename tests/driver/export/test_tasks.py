"""One export for each task, run on ExecuTorch's runtime and compared with what transformers answers.

Most skip the trial conversion, which other tests cover, to save time.
"""

import re

import numpy as np
import pillow_heif
import pytest
import torch
import transformers
from PIL import Image

import engine
from engine.backend.coreml.pte_files import read_pte
from engine.driver.export.inference.speech import windows
from engine.driver.export.inputs import read_picture, read_sound
from engine.driver.export.samples import pictures
from engine.runtime.execution.native import NativeProgram
from tests.cli.support import run, run_json
from tests.driver.export import checkpoints

pytestmark = pytest.mark.usefixtures("simulator")


@pytest.mark.slow
def test_text_to_text(tmp_path):
    model, folder = checkpoints.translator(tmp_path / "source", forced_eos_token_id=None), tmp_path / "out"
    made = run_json("export", tmp_path / "source", "-o", folder, "--context", 16, "--no-trial")
    assert [(each["name"], each["delegates"]) for each in made["methods"]] == [("encoder", 1), ("text_decoder", 1)]
    program = NativeProgram(read_pte(folder / "model.pte"))
    for text in ("a longer source", "short"):  # Nothing is reset between them.
        source, tokens = checkpoints.tokenizer("$A </s>")(text, return_tensors="pt").input_ids, torch.tensor([[2, 70]])
        encoded = program("encoder", source)[0].clone()
        got = [program("text_decoder", tokens[:, n : n + 1], encoded, torch.tensor([n]))[0].clone() for n in range(2)]
        torch.testing.assert_close(torch.cat(got, 1), model(source, decoder_input_ids=tokens).logits, atol=0.03, rtol=0)
    want = model.generate(source, max_new_tokens=6)[0, 1:].tolist()
    assert run_json("run", folder, "--prompt", "short", "--max-new-tokens", 6)["tokens"] == want
    assert "the prompt has 17 tokens" in run("run", folder, "--prompt", "x" * 16, status=2).stderr


@pytest.mark.slow
def test_speech_to_text(tmp_path):
    model, folder = checkpoints.transcriber(tmp_path / "source"), tmp_path / "out"
    engine.export(tmp_path / "source", folder, trial=False)

    def chirp(rate, seconds=0.8):
        times = np.arange(int(rate * seconds)) / rate
        return (0.3 * np.sin(2 * np.pi * (200 + 900 * times) * times) * np.sin(np.pi * times / 0.8)).astype("float32")

    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    features = extractor(chirp(16000), sampling_rate=16000, return_tensors="pt").input_features
    got = NativeProgram(read_pte(folder / "preprocessor.pte"))("forward", torch.from_numpy(chirp(16000)))[0]
    torch.testing.assert_close(got, features, atol=0.002, rtol=0)
    checkpoints.write_sound(tmp_path / "stereo.wav", [2 * chirp(44100), 0 * chirp(44100)], 44100, "pcm_f32le")
    for language in (None, "en", "de"):
        want = model.generate(features, language=language, max_new_tokens=5)[0, :5].tolist()
        assert engine.run(folder, input=tmp_path / "stereo.wav", language=language, max_new_tokens=5).tokens == want
    checkpoints.write_sound(tmp_path / "long.wav", [chirp(8000, 2.2)], 8000, "pcm_s16le")
    assert len(run_json("run", folder, "--input", tmp_path / "long.wav")["tokens"]) == 3 * 10  # All fill the context.
    checkpoints.write_sound(tmp_path / "empty.wav", [[]], 8000, "pcm_s16le")
    for options, problem in [
        ([tmp_path / "empty.wav"], "holds no sound"),
        ([folder / "plan.json"], "is not a sound file"),
        ([tmp_path / "long.wav", "--language", "xx"], "its codes are de, en"),
    ]:
        assert problem in run("run", folder, "--input", *options, status=2).stderr


@pytest.mark.parametrize(
    ("name", "codec", "options"), [("memo: 1.m4a", "aac", {}), ("no length.mp3", "libmp3lame", {"write_xing": "0"})]
)
def test_a_compressed_sound_is_read_whole(tmp_path, name, codec, options):
    tone = 0.4 * np.sin(np.arange(3 * 44100) * 2 * np.pi * 440 / 44100)
    sound = read_sound(checkpoints.write_sound(tmp_path / name, [tone, tone], 44100, codec, **options), 16000)
    assert len(sound) == pytest.approx(3 * 16000, abs=1200)
    assert float(sound[4000:-4000].std()) == pytest.approx(0.4 / 2**0.5, rel=0.06)


def test_a_heic_picture_is_turned_upright_once(tmp_path):
    pillow_heif.register_heif_opener()
    upright, exif = Image.fromarray(np.add.outer(np.arange(96) * 2, np.arange(64)).astype("uint8")), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).convert("RGB").save(tmp_path / "IMG.HEIC", exif=exif.tobytes(), quality=90)
    assert np.abs(np.asarray(read_picture(tmp_path / "IMG.HEIC"), float)[..., 0] - np.asarray(upright)).mean() < 3


@pytest.mark.slow
def test_ctc_speech_from_an_m4a_file(tmp_path):
    checkpoints.ctc_model(tmp_path / "source")
    engine.export(tmp_path / "source", folder := tmp_path / "out", shapes={"input_values": [[1, 16000]]}, trial=False)
    noise = np.random.default_rng(0).normal(0, 0.1, 44100 * 2)
    path = checkpoints.write_sound(tmp_path / "memo.m4a", [noise[:12000]], 44100, "aac")
    want = transformers.pipeline("automatic-speech-recognition", str(tmp_path / "source"))(read_sound(path, 16000))
    assert run_json("run", folder, "--input", path)["text"] == want["text"] != ""
    pieces = []
    engine.run(folder, input=checkpoints.write_sound(path, [noise], 44100, "aac"), stream=pieces.append)
    assert len(pieces) == 3
    assert "does not apply to a CTC model" in run("run", folder, "--input", path, "--language", "de", status=2).stderr


@pytest.mark.slow
def test_object_detection_at_two_aspect_ratios(tmp_path):
    checkpoints.detector(tmp_path / "source")
    engine.export(tmp_path / "source", tmp_path / "out", trial=False)
    published = transformers.pipeline("object-detection", str(tmp_path / "source"))
    for size in ((150, 100), (90, 200)):
        pictures()[0].resize(size).save(path := tmp_path / "picture.png")
        got = run_json("run", tmp_path / "out", "--input", path, "--threshold", 0)["objects"]
        assert [each["score"] for each in got] == sorted((each["score"] for each in got), reverse=True)
        for want in published(str(path), threshold=0):
            box, score = pytest.approx([*want["box"].values()], abs=2), pytest.approx(want["score"], abs=0.01)
            assert {"label": want["label"], "score": score, "box": box} in got


def test_a_long_sound_is_cut_in_its_pauses():
    sound = torch.ones(30_000)
    sound[14_000:14_200] = 0
    first, second = windows(sound, 16_000)
    assert 14_000 < len(first) < 14_200 and torch.equal(torch.cat([first, second]), sound)


@pytest.mark.slow
def test_sentence_embeddings_with_enumerated_lengths(tmp_path):
    model, weight = checkpoints.embedder(tmp_path / "source", {"pooling_mode_mean_tokens": True})
    run("export", tmp_path / "source", "-o", tmp_path / "out", "--shapes", "input_ids=1x8,1x24", "--no-trial")
    for text in ("Hi", "A longer text."):
        states = model(**checkpoints.tokenizer()(f"q: {text}", return_tensors="pt"))[0][0]
        want = torch.tanh(weight @ states.mean(0))
        got = run_json("run", tmp_path / "out", "--prompt", text)["embedding"]
        assert torch.dist(torch.tensor(got), want / want.norm()) < 0.005


@pytest.mark.slow
def test_text_classification_of_a_pair(tmp_path):
    model = checkpoints.text_classifier(tmp_path / "source")
    engine.export(tmp_path / "source", tmp_path / "out", context=16, trial=False)
    tokens = checkpoints.tokenizer()("one", "two", return_token_type_ids=True, return_tensors="pt")
    scores, order = model(**tokens).logits[0].softmax(0).sort(descending=True)
    got = run_json("run", tmp_path / "out", "--prompt", "one", "--pair", "two")["labels"]
    assert [each["label"] for each in got] == [model.config.id2label[n] for n in order.tolist()]
    assert [each["score"] for each in got] == pytest.approx(scores.tolist(), abs=0.005)
    assert r"\x1b[2Jmaybe" in run("run", tmp_path / "out", "--prompt", "one").stdout


def test_image_classification_and_a_failed_export_over_it(tmp_path):
    (model, processor), folder = checkpoints.image_classifier(tmp_path / "source"), tmp_path / "out"
    engine.export(tmp_path / "source", folder, trial=False)
    upright = Image.fromarray(np.add.outer(np.arange(60) * 4, np.arange(40) % 2 * 15).astype("uint8"))
    exif = Image.Exif()
    exif[0x0112] = 6  # As a phone saves a picture that was taken on its side.
    upright.rotate(90, expand=True).save(tmp_path / "photo.png", exif=exif)
    want = model(**processor(upright.convert("RGB"), return_tensors="pt")).logits[0].softmax(0)
    got = {each.label: each.score for each in engine.run(folder, input=tmp_path / "photo.png").labels}
    assert [got[f"LABEL_{n}"] for n in range(6)] == pytest.approx(want.tolist(), abs=0.001)
    assert "is not a picture" in run("run", folder, "--input", folder / "plan.json", status=2).stderr

    lossy = run("export", tmp_path / "source", "-o", tmp_path / "small", "--max-kl", 1, status=2)
    assert "--max-kl needs a model that writes tokens" in lossy.stderr
    before = {path: path.read_bytes() for path in folder.iterdir()}
    model.resnet.embedder.embedder.convolution.weight.data *= 1e5
    model.save_pretrained(tmp_path / "source")
    failed = run("export", tmp_path / "source", "-o", folder, "--ignore", "float16-range,float16-error", status=1)
    assert "was not written" in failed.stderr and "culprit: float16 range" in failed.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "photo.png", "source"]


@pytest.mark.slow
def test_a_limit_on_the_loss_fails_the_export(tmp_path):
    checkpoints.text_classifier(tmp_path, transformers.AutoModelForTokenClassification)
    with pytest.raises(engine.LoweringError, match=r"were not samples, compression leaves .* at least 30 were asked"):
        engine.export(tmp_path, tmp_path / "out", context=16, weights="palette2", min_db=30, trial=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_export_is_compressed_and_says_what_that_cost(tmp_path):
    checkpoints.language_model(tmp_path)
    options = "--context", 8, "--weights", "palette4", "--no-trial", "--min-db", 5, "--max-kl", 1
    summary = run("export", tmp_path, "-o", tmp_path / "small", *options).stdout
    conversion, loss = (
        float(re.search(rf"\n  {row} +([\d.]+) dB", summary)[1]) for row in ("conversion", "compression")
    )
    assert conversion > 40 > loss and "warning: compression loses much" in summary
    assert "4-bit palette" in summary and "KL divergence" in summary and "costs most" in summary
    assert run_json("run", tmp_path / "small", "--checks", tmp_path / "small" / "model.checks")["passed"]
    assert "4-bit palette" in (tmp_path / "small" / "report.html").read_text()
