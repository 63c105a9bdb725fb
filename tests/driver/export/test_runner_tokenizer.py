"""The folder's tokenizer, in the LLM runner's own tokenizer."""

import pytest
import tokenizers
import transformers

from engine.driver.export.runner_tokenizer import runner_tokenizer
from engine.driver.export.tokenizer_probe import Prompt, echoed_pieces
from tests.driver.export import checkpoints


def llama_2s_kind(legacy):
    """It has as many tokens as the other tests' tokenizer, so that they share one probe."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁b"]
    vocabulary = {name: number for number, name in enumerate(names)}
    return transformers.LlamaTokenizer(vocabulary, [("▁", "b")], add_bos_token=True, legacy=legacy)


@pytest.mark.parametrize(("legacy", "after_the_end"), [(False, "b"), (True, " b")])
def test_marks_for_spaces_are_rewritten(tmp_path, legacy, after_the_end):
    (tokenizer := llama_2s_kind(legacy)).save_pretrained(tmp_path)
    (found := runner_tokenizer(tokenizer)).save(tmp_path, tokenizer)
    assert (found.problem, found.bos_count) == (None, 1)
    (pieces,) = echoed_pieces((tmp_path / "tokenizer.json").read_text("utf-8"), 263, [Prompt("b é</s>b", 1, 7)])
    assert pieces == [b"<s>", b" b", b" ", b"\xc3", b"\xa9", b"</s>", after_the_end.encode()]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("b é</s>b") == tokenizer("b é</s>b")


@pytest.mark.parametrize(
    ("part", "value", "problem"),
    [
        ("pre_tokenizer", tokenizers.pre_tokenizers.Whitespace(), "cannot load"),
        ("normalizer", tokenizers.normalizers.Replace(tokenizers.Regex("^H"), "J"), None),
        ("decoder", tokenizers.decoders.WordPiece(), "the LLM runner"),
    ],
)
def test_what_the_runner_cannot_do_is_named(part, value, problem):
    setattr((tokenizer := checkpoints.tokenizer()).backend_tokenizer, part, value)
    found = runner_tokenizer(tokenizer).problem
    assert problem in found if problem else found is None
