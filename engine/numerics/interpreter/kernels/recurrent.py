"""Recurrent layers, over inputs of shape (steps, batch, features)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from engine.numerics.interpreter.kernels.registry import Unsupported, choose, kernel

# The definitions also allow a hard sigmoid and a scaled tanh, but give no coefficients for them.
_ACTIVATIONS = {"linear": lambda x: x, "relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return choose(_ACTIVATIONS, name.lower(), "activation")


def _in_order(x: Tensor, direction: str) -> Tensor:
    """A reversed layer emits its steps in the order it takes them, as coremltools' op tests expect."""
    return x.flip(0) if choose({"forward": False, "reverse": True}, direction, "direction") else x


@kernel
def rnn(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    direction: str,
    output_sequence: bool,
    activation: str,
    bias: Tensor | None = None,
) -> list[Tensor]:
    hidden, steps = initial_h, []
    for projected in linear(_in_order(x, direction), weight_ih, bias):
        hidden = _activation(activation)(projected + linear(hidden, weight_hh))
        steps.append(hidden)
    return [torch.stack(steps) if output_sequence else hidden[None], hidden]


@kernel
def gru(
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    direction: str,
    output_sequence: bool,
    recurrent_activation: str,
    activation: str,
    bias: Tensor | None = None,
    reset_after: bool = False,
    input_bias: Tensor | None = None,
) -> list[Tensor]:
    """Follows coremltools' op tests, not the formula in the op's documentation.

    The reset gate scales the hidden state before its product with the weights. With `reset_after` it scales the product
    and `bias`, as in torch, and `input_bias` is the bias of the input.
    """
    if input_bias is not None and not reset_after:
        raise Unsupported("the definition does not say how input_bias is used without reset_after")
    gate, squash = _activation(recurrent_activation), _activation(activation)
    bias_x, bias_h = (input_bias, bias) if reset_after else (bias, None)
    hidden, steps = initial_h, []
    for projected in linear(_in_order(x, direction), weight_ih, bias_x):
        reset_x, candidate_x, update_x = projected.chunk(3, -1)
        reset_h, candidate_h, update_h = linear(hidden, weight_hh, bias_h).chunk(3, -1)
        reset = gate(reset_x + reset_h)
        recurrent = reset * candidate_h if reset_after else linear(reset * hidden, weight_hh.chunk(3)[1])
        candidate = squash(candidate_x + recurrent)
        update = gate(update_x + update_h)
        hidden = (1 - update) * candidate + update * hidden
        steps.append(hidden)
    return [torch.stack(steps) if output_sequence else hidden[None], hidden]


@kernel
def lstm(
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    direction: str,
    output_sequence: bool,
    recurrent_activation: str,
    cell_activation: str,
    activation: str,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    weight_ih_back: Tensor | None = None,
    weight_hh_back: Tensor | None = None,
    bias_back: Tensor | None = None,
    peephole_back: Tensor | None = None,
    clip: float | None = None,
) -> list[Tensor]:
    gate, squash_input, squash_output = map(_activation, (recurrent_activation, cell_activation, activation))

    def scan(projections: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor, peep: Tensor | None) -> list[Tensor]:
        peep_input, peep_forget, peep_output = (0, 0, 0) if peep is None else peep.chunk(3)
        steps = []
        for projected in projections:
            admit, forget, output, candidate = (projected + linear(hidden, weight)).chunk(4, -1)
            cell = gate(forget + peep_forget * cell) * cell + gate(admit + peep_input * cell) * squash_input(candidate)
            if clip is not None:
                cell = cell.clamp(-clip, clip)  # The cell state, as under TensorFlow's cell_clip, which maps to this.
            hidden = gate(output + peep_output * cell) * squash_output(cell)
            steps.append(hidden)
        return [torch.stack(steps), hidden, cell]

    if direction == "bidirectional":
        (h_ahead, h_back), (c_ahead, c_back) = initial_h.chunk(2, -1), initial_c.chunk(2, -1)
        ahead = scan(linear(x, weight_ih, bias), h_ahead, c_ahead, weight_hh, peephole)
        back = scan(linear(x.flip(0), weight_ih_back, bias_back), h_back, c_back, weight_hh_back, peephole_back)
        back[0] = back[0].flip(0)
        sequence, hidden, cell = (torch.cat(halves, -1) for halves in zip(ahead, back, strict=True))
    else:
        projections = linear(_in_order(x, direction), weight_ih, bias)
        sequence, hidden, cell = scan(projections, initial_h, initial_c, weight_hh, peephole)
    return [sequence if output_sequence else hidden[None], hidden, cell]
