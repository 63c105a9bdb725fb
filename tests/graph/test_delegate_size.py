import itertools
import random
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import engine
from engine import RulesPartitioner
from engine.backend.executorch import internals
from engine.driver.pipeline.lowering import configure_lowering
from engine.errors import EngineError
from engine.graph.planning.planner import lay_out
from engine.graph.planning.segments import choose_cuts
from engine.graph.planning.verdicts import RuleEvaluator
from tests.models import export, lower, values

# A 64 by 64 weight has 8,192 bytes in float16.
ONE_LAYER = "9KB"


def linears(*widths):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)).requires_grad_(False)


def through(s, x):
    for layer in s.layers:
        x = layer(x).tanh()
    return x


def layers_in_each(lowered):
    return [sum(op.op_type == "linear" for op in saved.function.operations) for saved in lowered.saved()]


def cases(lowered, verdict):
    return [finding.case for finding in lowered.findings(verdict) if finding.rule == "delegate-size"]


def test_the_cuts_are_the_fewest_and_then_the_cheapest():
    draw = random.Random(0)
    for _ in range(300):
        count = draw.randint(1, 7)
        blocks = [{key: 1 + key % 4 for key in draw.sample(range(9), draw.randint(0, 2))} for _ in range(count)]
        costs = [draw.randint(0, 5) for _ in blocks]

        def fits(cuts, blocks=blocks):
            spans = itertools.pairwise([0, *cuts, len(blocks)])
            return all(sum(dict(itertools.chain(*(b.items() for b in blocks[i:j]))).values()) <= 8 for i, j in spans)

        every = [cuts for n in range(count) for cuts in itertools.combinations(range(1, count), n) if fits(cuts)]
        chosen = choose_cuts(blocks, costs, 8)
        assert fits(chosen)
        assert (len(chosen), sum(costs[n] for n in chosen)) == min((len(c), sum(costs[n] for n in c)) for c in every)


@pytest.mark.slow
def test_a_large_delegate_is_cut_where_the_least_data_crosses():
    program = export(through, values(4, 64), layers=linears(64, 64, 64, 16, 256, 32))
    lowered = lower(program, max_delegate_size="30KB")
    assert (layers_in_each(lowered), lowered.on_cpu) == ([3, 2], [])
    assert "over the limit of 30.0 KB" in str(lowered.plan) and "128 bytes cross" in str(lowered.plan)
    assert layers_in_each(lower(program, right=False, max_delegate_size="30KB", ignore=["delegate-size"])) == [5]


def test_an_op_over_the_limit_gets_its_own_delegate_and_a_warning():
    lowered = lower(export(through, values(4, 8), layers=linears(8, 64, 256, 8)), max_delegate_size=ONE_LAYER)
    assert (layers_in_each(lowered), cases(lowered, "warn")) == ([1, 1, 1], ["one-op"])


@pytest.mark.parametrize(
    ("weights", "limit"), [(None, "70KB"), ("int8", "36KB"), ("int4", "21KB"), ("palette4", "20KB")]
)
def test_weights_count_as_they_are_stored_and_a_tied_one_is_copied(weights, limit):
    layers = linears(*[128] * 5)
    layers[3].weight = layers[0].weight
    lowered = lower(export(through, values(4, 128), layers=layers), weights=weights, max_delegate_size=limit)
    assert (layers_in_each(lowered), lowered.on_cpu) == ([2, 2], [])
    assert [len(partition.inputs) for partition in lowered.plan.partitions] == [1, 1]
    assert len(lowered.plan.weights) == 4
    assert sum(weight.bytes for weight in lowered.plan.weights) <= 2 * 1000 * int(limit[:2])


def test_the_users_of_a_buffer_stay_together():
    def body(s, x):
        narrow = s.layers[1](s.layers[0](x) + s.memory).tanh()
        return s.layers[3](s.memory.copy_(s.layers[2](narrow).tanh()) * 2)

    program = export(body, values(4, 64), layers=linears(64, 64, 8, 64, 64), memory=torch.zeros(4, 64))
    lowered = lower(program, max_delegate_size="11KB")
    assert (layers_in_each(lowered), lowered.plan.state[0].placement) == ([3, 1], "coreml")


def test_a_value_that_cannot_cross_is_not_cut_at():
    def body(s, x):
        codes = (x * 9).to(torch.int8)
        return through(s, x) + codes.float()

    lowered = lower(export(body, values(4, 64), layers=linears(64, 64, 64)), max_delegate_size=ONE_LAYER)
    assert (layers_in_each(lowered), lowered.on_cpu, cases(lowered, "warn")) == ([2], [], ["no-cut"])
    assert "narrow-integer-output" in lowered.findings("warn")[0].reason


def test_a_value_beyond_float16_crosses_whole():
    def body(s, x):
        hidden = s.layers[0](x * 300) * 1000
        return nn.functional.layer_norm(s.layers[1](hidden), [64])

    lowered = lower(export(body, values(4, 64), layers=linears(64, 64, 64)), max_delegate_size=ONE_LAYER)
    assert layers_in_each(lowered) == [1, 1]


def with_views(s, x):
    length = x.shape[0]
    for layer in s.layers:
        x = layer(x).view(length, 2, -1).softmax(-1).view(length, -1)
    return x


def dynamic_program():
    length = {0: torch.export.Dim("length", min=2, max=16)}
    return export(with_views, values(4, 32), dynamic=(length,), layers=linears(32, 128, 32, 64))


@pytest.mark.slow
def test_a_dynamic_size_does_not_hold_the_layers_together():
    lowered = lower(dynamic_program(), max_delegate_size=ONE_LAYER)
    assert (layers_in_each(lowered), lowered.on_cpu) == ([1, 1, 1], [])


@pytest.mark.slow
def test_each_delegate_gets_the_enumerated_shapes_of_its_own_inputs():
    program = dynamic_program()
    shapes = {program.graph_signature.user_inputs[0]: [[4, 32], [16, 32]]}
    lowering = configure_lowering({"forward": program}, "ios18", shapes=shapes, max_delegate_size=ONE_LAYER)
    run, x = engine.interpret(lowering.pte.buffer), values(16, 32)
    assert len(lowering.plans[0].partitions) == 3
    torch.testing.assert_close(run("forward", x)[0], program.module()(x), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_model_of_llama_1bs_shape_is_cut_by_default():
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.zeros(1, 32, dtype=torch.int64)
        program = export(lambda s, x: s.model(x).logits, ids, model=model)
    request = RulesPartitioner("ios18")._request()
    book = request.settings.book(18)
    trusted = set(program.graph.nodes)
    layout = lay_out(
        internals.source_of_program(program, book.environment),
        RuleEvaluator(book),
        replace(request.options, trusted=trusted),
    )
    # The table's 525 MB are stored twice, beside 1.95 GB of layers.
    assert len(layout.partitions) == 4
    assert {finding.case for own in layout.size_findings.values() for finding in own} == {"cut"}


def test_a_bad_size_is_refused():
    with pytest.raises(EngineError, match=r"max_delegate_size \(--max-delegate-size\) is a positive number"):
        RulesPartitioner("ios18", max_delegate_size="large")


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_an_infinite_mask_is_repaired_in_every_delegate(fused):
    def body(s, x):
        mask = torch.full((4, 4), -torch.inf).triu(1)
        for layer in s.layers:
            x = layer(x)
            x = (
                nn.functional.scaled_dot_product_attention(x, x, x, mask)
                if fused
                else (x @ x.mT + mask).softmax(-1) @ x
            )
        return x

    lowered = lower(export(body, values(1, 4, 64) / 4, layers=linears(64, 64, 64, 64)), max_delegate_size=ONE_LAYER)
    repaired = [node.partition for node in lowered.plan.nodes if any(f.rule == "infinite-mask" for f in node.findings)]
    assert len(repaired) == 3 and len(set(repaired)) > 1
    assert "infinite-mask-entering" in lowered.rules("repair")
