"""With `fix`, ops whose sizes are computed at run time stay in one delegate."""

import math

import pytest
from executorch.exir import to_edge_transform_and_lower
from torch.export import Dim
from torch.nn import functional

import engine
from engine.backend.coreml.specs import enumerated_shapes_spec, specs_for
from tests.models import export, lower, values

LENGTH = {2: Dim.DYNAMIC(min=4, max=3000)}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_samples_the_right_positions_beyond_the_integers_of_float16(mode):
    def body(s, x, skip):
        return functional.interpolate(x, skip.shape[2], mode=mode) + skip

    lowered = lower(export(body, values(1, 1, 2222), values(1, 1, 2626), dynamic=(LENGTH, LENGTH)), fix=True)
    assert lowered.on_cpu == [] and "resize-at-run-time" in lowered.rules("repair")


def test_a_size_that_is_recomputed_from_a_factor_needs_no_floats():
    def body(s, x):
        return functional.interpolate(x, scale_factor=0.75, recompute_scale_factor=True)

    assert lower(export(body, values(1, 2, 9), dynamic=(LENGTH,)), fix=True).on_cpu == []


@pytest.mark.slow
def test_padding_to_a_multiple_that_is_rounded_up_from_a_quotient_is_one_delegate():
    def body(s, x):
        length = x.shape[2]
        return functional.pad(x * 2, (0, math.ceil(length / 4) * 4 - length)) + 1

    assert lower(export(body, values(1, 1, 2049), dynamic=(LENGTH,)), fix=True).on_cpu == []


def test_with_enumerated_shapes_the_error_advises_fix_and_not_a_partial_graph():
    program = export(lambda s, x: functional.adaptive_avg_pool1d(x, 3), values(1, 2, 8), dynamic=(LENGTH,))
    listed = enumerated_shapes_spec(program, {"inputs_0": [[1, 2, 8], [1, 2, 12]]})
    specs = [*specs_for("fp16"), listed]
    with pytest.raises(engine.LoweringError, match=r"(?s)fix=True.*enumerated shapes only with the whole graph"):
        to_edge_transform_and_lower(
            program, None, [engine.RulesPartitioner(compile_specs=specs, lower_full_graph=True)]
        )
