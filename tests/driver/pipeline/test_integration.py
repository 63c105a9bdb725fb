"""The rules from ExecuTorch's recipes and from its LLM export."""

import json

import pytest
import torch
from executorch.backends.apple.coreml import partition
from executorch.backends.apple.coreml.recipes import CoreMLRecipeType
from executorch.export import ExportRecipe, export
from torch.nn import functional

import engine
from engine.backend.coreml.packages import read_file
from tests.models import Model, values


def test_a_recipe(tmp_path):
    model, inputs = Model(lambda s, x: functional.gelu(x, approximate="tanh") + 1 / x.abs()), (values(2, 4),)
    stock = ExportRecipe.get_recipe(CoreMLRecipeType.FP32)
    recipe = engine.with_rules(stock, "ios17")
    (tmp_path / "m.pte").write_bytes(export(model, [inputs], recipe).get_pte_buffer())
    (ours,), (saved,) = recipe.lowering_recipe.partitioners, read_file(tmp_path / "m.pte")["forward"]
    assert (ours.plan.target, ours.plan.precision, saved.ios) == ("iOS17", "fp32", 17)
    assert [op.mode.val for op in saved.function.operations if op.op_type == "gelu"] == ["TANH_APPROXIMATION"]
    assert type(stock.lowering_recipe.partitioners[0]) is partition.CoreMLPartitioner
    with pytest.raises(engine.EngineError, match="no CoreMLPartitioner"):
        engine.with_rules(ExportRecipe())


def test_export_llm(tmp_path):
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    sizes = {"dim": 32, "multiple_of": 32, "n_heads": 2, "n_layers": 1, "norm_eps": 1e-5, "vocab_size": 64}
    (tmp_path / "params.json").write_text(json.dumps(sizes))
    torch.manual_seed(0)
    model = construct_transformer(ModelArgs(**sizes)).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pth")  # Without a checkpoint, the norms' weights are garbage.
    config, stock = LlmConfig(), partition.CoreMLPartitioner
    config.base.params, config.export.output_name = str(tmp_path / "params.json"), str(tmp_path / "llm.pte")
    config.model.use_kv_cache, config.model.enable_dynamic_shape = True, False
    config.backend.coreml.enabled, config.backend.coreml.ios = True, 18
    config.base.checkpoint = str(tmp_path / "weights.pth")
    (plan,) = engine.export_llm(config, fix=True)
    assert len(read_file(tmp_path / "llm.pte")["forward"]) == len(plan.partitions) == 1
    assert any(finding.rule.startswith("rms-norm") for node in plan.nodes for finding in node.findings)
    assert partition.CoreMLPartitioner is stock
    (saved,) = read_file(tmp_path / "llm.pte")["forward"]
    assert saved.compute_units == "cpu_only" and {state.placement for state in plan.state} == {"cpu"}
    program, tokens = engine.interpret(tmp_path / "llm.pte"), torch.tensor([[5, 9, 2]])
    for position in range(3):
        (logits,) = program("forward", tokens[:, position : position + 1], torch.tensor([position]))
    torch.testing.assert_close(logits, model(tokens), atol=0.02, rtol=0)
