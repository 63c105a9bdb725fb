"""Cases for ops that only mean something within a larger function. Each gives a function, its inputs and results."""

import torch
from coremltools.converters.mil import Builder as mb

from tests.numerics.interpreter.support import build, spec, spec_of

PROGRAMS = {}


def program(*op_types):
    def add(maker):
        PROGRAMS[maker] = set(op_types)
        return maker

    return add


@program("cond")
def branches(draw):
    def body(x):
        doubled = mb.mul(x=x, y=2.0)

        def branch_on(pred):
            return mb.cond(pred=pred, _true_fn=lambda: mb.relu(x=doubled), _false_fn=lambda: mb.abs(x=x))

        return [branch_on(mb.greater(x=mb.reduce_max(x=x), y=bound)) for bound in (-9.0, 9.0)]

    x = draw.floats()
    return build(body, x=spec_of(x)), {"x": x}, [(2 * x).relu(), x.abs()]


@program("while_loop")
def repeated_product(draw):
    def body(x):
        factor = mb.tanh(x=x)  # Read only from inside the loop, on every iteration.
        return mb.while_loop(
            _cond=lambda step, _: mb.less(x=step, y=count),
            _body=lambda step, product: (mb.add(x=step, y=1), mb.mul(x=product, y=factor)),
            loop_vars=(0, x),
        )

    x, count = draw.floats(), draw.int(2, 5)
    return build(body, x=spec_of(x)), {"x": x}, [count, x * x.tanh() ** count]


@program("make_list", "list_write", "list_scatter", "list_read", "list_gather", "list_length")
def lists(draw):
    def body(rows, row):
        items = mb.make_list(init_length=2, elem_shape=(width,))
        items = mb.list_write(ls=mb.list_scatter(ls=items, indices=[1, 0], value=rows), index=3, value=row)
        return mb.list_read(ls=items, index=1), mb.list_gather(ls=items, indices=[3, 0, 2]), mb.list_length(ls=items)

    width = draw.int(1, 5)
    rows, row = draw.floats((2, width)), draw.floats((width,))
    function = build(body, rows=spec(2, width), row=spec(width))
    return function, {"rows": rows, "row": row}, [rows[0], torch.stack([row, rows[1], row * 0]), 4]


@program("read_state", "coreml_update_state")
def state_read_before_and_after_an_update(draw):
    def body(x, cache):
        return mb.read_state(input=cache), mb.coreml_update_state(state=cache, value=x), mb.read_state(input=cache)

    x = draw.floats()
    return build(body, x=spec_of(x), cache=mb.StateTensorSpec(tuple(x.shape))), {"x": x}, [0 * x, x, x]
