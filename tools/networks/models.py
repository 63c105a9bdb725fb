"""Rebuilds networks whose compute plans others have published, with random weights of the same shapes.

Each builder returns an MLModel. `w` makes a weight, `c` is a count of channels, and `n` one of tokens.
Layers share one weight for each role, which keeps the files small and changes no op or shape.
"""

from __future__ import annotations

import functools
from typing import Any

import coremltools as ct
import coremltools.optimize.coreml as cto
import numpy as np
import torch
import torch.nn.functional as F
from coremltools.converters.mil.mil import types

RANDOM = np.random.default_rng(0)
F16, I32, T = np.float16, np.int32, ct.target


@functools.cache
def w(role: Any, *shape: int) -> Any:
    return torch.from_numpy(RANDOM.random(shape, np.float32) / 50 + 0.001)


def conv(
    x: Any,
    role: Any,
    cin: int,
    cout: int,
    k: int = 1,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
    bias: bool = True,
    pad: Any = None,
) -> Any:
    pad = dilation * (k // 2) if pad is None else pad
    return F.conv2d(
        x, w(role, cout, cin // groups, k, k), w(role, cout) if bias else None, stride, pad, dilation, groups
    )


def linear(x: Any, role: Any, cin: int, cout: int) -> Any:
    return F.linear(x, w(role, cout, cin), w(role, cout))


def bn(x: Any, c: int) -> Any:
    return F.batch_norm(x, w("mean", c), w("var", c), w("gain", c), w("shift", c))


def grow(x: Any, size: Any, corners: bool = False) -> Any:
    return F.interpolate(x, size, mode="bilinear", align_corners=corners)


def convert(body: Any, inputs: Any, target: Any, outputs: Any = None, state: Any = None) -> Any:
    """`body(*inputs)`, or `body(state, *inputs)` if `state` gives a shape."""

    class Net(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            if state:
                self.register_buffer("cache", torch.zeros(state))

        def forward(self, *xs: Any) -> Any:
            return body(self.cache, *xs) if state else body(*xs)

    def whole(each: Any) -> Any:
        return getattr(each, "dtype", None) is types.int32

    examples = tuple(torch.zeros(each.shape.to_list(), dtype=torch.int32 if whole(each) else None) for each in inputs)
    with torch.no_grad():
        Net().eval()(*examples)  # Makes the weights, so that the trace sees constants.
        traced = torch.jit.trace(Net().eval(), examples, check_trace=False)
    states = [ct.StateType(ct.TensorType(shape=state, dtype=F16), name="cache")] if state else None
    model = ct.convert(
        traced,
        inputs=inputs,
        outputs=outputs,
        states=states,
        minimum_deployment_target=target,
        convert_to="mlprogram",
        skip_model_load=True,
    )
    w.cache_clear()
    return model


def tensor(name: Any, *shape: Any, dtype: Any = np.float32) -> Any:
    return ct.TensorType(name, shape, dtype)


def depth_model(body: Any, width: int, height: int) -> Any:
    def normalized(x: Any) -> Any:
        return body((x - w("pixel mean", 1, 3, 1, 1)) / w("pixel spread", 1, 3, 1, 1))

    return convert(
        normalized,
        [ct.ImageType("image", (1, 3, height, width), scale=1 / 255)],
        T.iOS16,
        [ct.ImageType("depth", color_layout=ct.colorlayout.GRAYSCALE_FLOAT16)],
    )


def mobilenet_edgetpu() -> Any:
    import timm

    net = timm.create_model("mobilenet_edgetpu_100", num_classes=1001).eval()
    net.global_pool, net.classifier = torch.nn.AvgPool2d(7), torch.nn.Conv2d(1280, 1001, 1)
    net.flatten = torch.nn.Identity()
    net.requires_grad_(False)
    image = ct.ImageType("image", (1, 3, 224, 224), scale=1 / 127.5, bias=[-1] * 3)
    return convert(
        lambda x: net(x).reshape(1, 1001).softmax(1),
        [image],
        T.iOS17,
        [ct.TensorType(dtype=np.float32)],
    )


def depth_anything_2(width: int = 448, height: int = 336) -> Any:
    rows, columns, c = height // 14, width // 14, 384
    n = rows * columns + 1

    def norm(x: Any) -> Any:
        return F.layer_norm(x, (c,), w("gain", c), w("shift", c))

    def unit(x: Any, role: Any) -> Any:
        return conv(conv(x.relu(), role, 64, 64, 3).relu(), role + "2", 64, 64, 3) + x

    def body(x: Any) -> Any:
        x = conv(x, "patch", 3, c, 14, 14, pad=0).reshape(1, c, n - 1).transpose(1, 2)
        x = torch.cat([w("class", 1, 1, c), x], 1)
        places = grow(w("places", 1, c, 37, 37), (rows, columns)).permute(0, 2, 3, 1).reshape(1, n - 1, c)
        x, taps = x + torch.cat([w("class place", 1, 1, c), places], 1), []
        for layer in range(12):
            qkv = linear(norm(x), "qkv", c, 3 * c).reshape(1, n, 3, 6, 64).permute(2, 0, 3, 1, 4)
            q, k, v = qkv[0] * 0.125, qkv[1], qkv[2]
            mixed = ((q @ k.transpose(-2, -1)).softmax(-1) @ v).transpose(1, 2).reshape(1, n, c)
            x = x + linear(mixed, "out", c, c) * w("scale", c)
            x = x + linear(F.gelu(linear(norm(x), "up", c, 4 * c)), "down", 4 * c, c) * w("scale", c)
            taps += [x] * (layer % 3 == 2)
        maps = []
        for tap, d in zip([norm(tap)[:, 1:] for tap in taps], (48, 96, 192, 384), strict=True):
            x = conv(tap.permute(0, 2, 1).reshape(1, c, rows, columns), "project", c, d)
            if d < 192:
                x = F.conv_transpose2d(x, w("spread", d, d, 192 // d, 192 // d), w("spread", d), 192 // d)
            maps.append(conv(x, "shrink", d, d, 3, 2) if d == 384 else x)
        maps = [conv(x, "lateral", d, 64, 3, bias=False) for x, d in zip(maps, (48, 96, 192, 384), strict=True)]
        for level in range(4):
            x = x + unit(maps[3 - level], "a") if level else maps[3]
            x = conv(grow(unit(x, "b"), (rows << level, columns << level), True), "merge", 64, 64)
        x = grow(conv(x, "head", 64, 32, 3), (height, width), True)
        return conv(conv(x, "head", 32, 32, 3).relu(), "head", 32, 1).relu()

    return depth_model(body, width, height)


def lewm(blocks_of: Any = None) -> Any:
    """A 6-layer conditioned transformer made of 1x1 convs, on (1, 192, 3 steps, 300 candidates)."""

    def norm(x: Any, affine: bool = False) -> Any:
        centred = x - x.mean(1, True)
        x = centred * ((centred * centred).mean(1, True) + 1e-5).rsqrt()
        return x * w("gain", 1, 192, 1, 1) + w("shift", 1, 192, 1, 1) if affine else x

    def attend(q: Any, k: Any, v: Any) -> Any:
        scores = []
        for step in range(3):
            score = conv(q * k[:, :, step : step + 1], "sum heads", 1024, 16, bias=False)
            scores.append(score + w(step, 1, 1, 3, 1) if step else score)
        top = functools.reduce(torch.maximum, scores)
        powers = [(score - top).exp() for score in scores]
        total, out = functools.reduce(torch.add, powers), None
        for step in range(3):
            term = conv(powers[step] / total, "spread heads", 16, 1024, bias=False) * v[:, :, step : step + 1]
            out = out + term if step else term
        return out

    def body(x: Any, action: Any) -> Any:
        x, action = x + w("places", 1, 192, 3, 1), F.silu(action)
        for n in range(6):
            mod = conv(action, ("mod", n), 192, 1152).chunk(6, 1)
            qkv = conv(norm(norm(x) * (1 + mod[1]) + mod[0], True), ("qkv", n), 192, 3072, bias=False)
            x = x + mod[2] * conv(attend(*qkv.chunk(3, 1)), ("out", n), 1024, 192)
            hidden = F.gelu(conv(norm(norm(x) * (1 + mod[4]) + mod[3], True), ("up", n), 192, 2048))
            x = x + mod[5] * conv(hidden, ("down", n), 2048, 192)
        return conv(F.gelu(conv(norm(x, True), "head", 192, 2048)), "head", 2048, 192)

    model = convert(body, [ct.TensorType(name, (1, 192, 3, 300)) for name in ("x", "action")], T.iOS18)
    if blocks_of:
        how = cto.OpLinearQuantizerConfig(dtype="int4", granularity="per_block", block_size=blocks_of)
        model = cto.linear_quantize_weights(model, cto.OptimizationConfig(how))
    return model


# Language models in the layout that CoreML-LLM exports: 1x1 convs, an RMS norm through layer_norm, and a cache that is
# written by mask.
def to_channels(x: Any) -> Any:
    return x.permute(0, 2, 1).unsqueeze(2)


def to_tokens(x: Any) -> Any:
    return x.squeeze(2).permute(0, 2, 1)


def project(x: Any, role: Any, cin: int, cout: int) -> Any:
    return conv(x, role, cin, cout, bias=False)


def rms(x: Any, c: int) -> Any:
    return F.layer_norm(torch.cat([x, -x], -1), (2 * c,)).chunk(2, -1)[0] * w("gain", c)


def rotate(x: Any, cos: Any, sin: Any) -> Any:
    scaled = x * cos
    low, high = x.chunk(2, -1)
    return scaled + torch.cat([-high, low], -1) * sin


def attention(
    x: Any,
    c: int,
    heads: int,
    kv_heads: int,
    d: int,
    n: int,
    angles: Any,
    mask: Any,
    write: Any = None,
    flat_norm: bool = False,
) -> Any:
    def part(role: Any, count: int, normed: bool) -> Any:
        y = project(x, role, c, count * d).view(1, count, d, n).permute(0, 1, 3, 2)
        if normed and flat_norm:
            return rms(y.reshape(1, count, d), d).view(1, count, 1, d)
        return rms(y, d) if normed else y

    q, k, v = part("q", heads, True), part("k", kv_heads, True), part("v", kv_heads, False)
    q, k = rotate(q, *angles), rotate(k, *angles)
    k, v = write(k, v) if write else (k, v)
    if kv_heads == 1:
        k, v = (y.unsqueeze(2).repeat(1, 1, heads, 1, 1).view(1, heads, -1, d) for y in (k, v))
    else:
        k, v = (y.repeat_interleave(heads // kv_heads, 1) for y in (k, v))
    y = (q @ k.transpose(-1, -2) * d**-0.5 + mask).softmax(-1) @ v
    return to_tokens(project(to_channels(y.permute(0, 2, 1, 3).reshape(1, n, heads * d)), "o", heads * d, c))


def gated(x: Any, c: int, inner: int, activation: Any) -> Any:
    x = to_channels(rms(x, c))
    gate, up = project(x, "gate", c, inner), project(x, "up", c, inner)
    return to_tokens(project(activation(gate) * up, "down", inner, c))


def masked_write(cache: Any, slots: Any, where: Any) -> Any:
    def write(*new: Any) -> Any:
        old = [cache[slot].unsqueeze(0) for slot in slots]
        blended = [before * (1 - where) + y.repeat(1, 1, 2048, 1) * where for before, y in zip(old, new, strict=True)]
        for slot, y in zip(slots, blended, strict=True):
            cache[slot] = y.squeeze(0)
        return blended

    return write


def greedy(x: Any, c: int, vocabulary: int) -> Any:
    logits = to_tokens(F.conv2d(to_channels(rms(x, c)), w("words", vocabulary, c)[:, :, None, None])).squeeze(0)
    best = logits.argmax(-1)
    return best, logits.gather(-1, best.unsqueeze(-1)).squeeze(-1)


def decoder(body: Any, cache: Any, *extra: Any) -> Any:
    inputs = [
        tensor("token", 1, 1, dtype=I32),
        tensor("position", 1, dtype=I32),
        tensor("mask", 1, 1, 1, 2048, dtype=F16),
        tensor("where", 1, 1, 2048, 1, dtype=F16),
        *extra,
    ]
    outputs = [ct.TensorType(dtype=dtype) for dtype in (I32, F16, F16)[: 2 + len(extra)]]
    return convert(body, inputs, T.iOS26, outputs, cache)


def lfm2() -> Any:
    attending, c = [2, 5, 8, 10, 12, 14], 1024

    def body(cache: Any, token: Any, position: Any, mask: Any, where: Any, windows: Any) -> Any:
        x, kept = F.embedding(token, w("words", 65536, c)), list[Any]()
        angles = [w(kind, 4096, 64).index_select(0, position).view(1, 1, 1, 64) for kind in range(2)]
        for n in range(16):
            y = to_channels(rms(x, c))
            if n in attending:
                slot = attending.index(n)
                x = x + attention(y, c, 16, 8, 64, 1, angles, mask, masked_write(cache, (slot, 6 + slot), where))
            else:
                into, out, y = project(y, "in", c, 3 * c).chunk(3, 1)
                y = into * y
                window = torch.cat([windows[len(kept)].unsqueeze(0).unsqueeze(2)[..., 1:3], y], -1)
                kept.append(window.squeeze(0).squeeze(1))
                x = x + to_tokens(project(out * F.conv2d(window, w("short", c, 1, 1, 3), groups=c), "o", c, c))
            x = x + gated(x, c, 4608, F.silu)
        return *greedy(x, c, 65536), torch.stack(kept)

    return decoder(body, (12, 8, 2048, 64), tensor("windows", 10, c, 3, dtype=F16))


def qwen3_layers(x: Any, cos: Any, sin: Any, mask: Any, layers: int, n: int, remember: Any = None) -> Any:
    """Qwen3-0.6B with plain linears, from embeddings to the last token's logits. `n` is -1 for a flexible length."""

    def norm(y: Any, c: int) -> Any:
        return w("gain", c) * (y * (y.pow(2).mean(-1, True) + 1e-6).rsqrt())

    def dense(y: Any, role: Any, cin: int, cout: int) -> Any:
        return F.linear(y, w(role, cout, cin))

    def turn(y: Any) -> Any:
        return y * cos + torch.cat([-y[..., 64:], y[..., :64]], -1) * sin

    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    for layer in range(layers):
        y = norm(x, 1024)
        q, k, v = (
            dense(y, role, 1024, heads * 128).view(1, n, heads, 128).transpose(1, 2)
            for role, heads in (("q", 16), ("k", 8), ("v", 8))
        )
        q, k = turn(norm(q, 128)), turn(norm(k, 128))
        k, v = remember(layer, k, v) if remember else (k, v)
        k, v = (y.unsqueeze(2).repeat(1, 1, 2, 1, 1).reshape(1, 16, n, 128) for y in (k, v))
        y = ((q @ k.transpose(2, 3) * 128**-0.5 + mask).softmax(-1) @ v).transpose(1, 2).reshape(1, n, 2048)
        x = x + dense(y, "o", 2048, 1024)
        y = norm(x, 1024)
        x = x + dense(F.silu(dense(y, "gate", 1024, 3072)) * dense(y, "up", 1024, 3072), "down", 3072, 1024)
    return dense(norm(x[:, -1:], 1024), "words", 1024, 151936)


def qwen3_inputs(n: int, seen: Any) -> Any:
    return [tensor("x", 1, n, 1024), tensor("cos", 1, n, 128), tensor("sin", 1, n, 128), tensor("mask", 1, 1, n, seen)]


def qwen3_prefill() -> Any:
    return convert(
        lambda x, cos, sin, mask: qwen3_layers(x, cos, sin, mask, 28, 128),
        qwen3_inputs(128, 128),
        T.iOS18,
        [ct.TensorType(dtype=np.float32)],
    )


def qwen3_flexible_decoder(layers: int = 4) -> Any:
    """Two states for each layer, sliced by flexible lengths. Only 4 of the 28 layers, to save time."""
    names = [f"{kind}_{layer}" for layer in range(layers) for kind in "kv"]

    class Net(torch.nn.Module):
        def forward(self, x: Any, cos: Any, sin: Any, mask: Any) -> Any:
            end = mask.shape[-1]
            start = end - x.shape[1]

            def remember(layer: int, *new: Any) -> Any:
                caches = [getattr(self, name) for name in names[2 * layer : 2 * layer + 2]]
                for cache, y in zip(caches, new, strict=True):
                    cache[:, :, start:end] = y
                return [cache[:, :, :end] for cache in caches]

            return qwen3_layers(x, cos, sin, mask, layers, -1, remember)

    net = Net().eval()
    for name in names:
        net.register_buffer(name, torch.zeros(1, 8, 512, 128))
    examples = tuple(torch.zeros(each.shape.to_list()) for each in qwen3_inputs(1, 5))
    net(*examples)
    states = [ct.StateType(ct.TensorType(shape=(1, 8, 512, 128), dtype=F16), name=name) for name in names]
    inputs = qwen3_inputs(ct.RangeDim(1, 512, 1), ct.RangeDim(1, 512, 1))
    return ct.convert(
        torch.jit.trace(net, examples, check_trace=False),
        inputs=inputs,
        states=states,
        skip_model_load=True,
        outputs=[ct.TensorType(dtype=np.float32)],
        minimum_deployment_target=T.iOS18,
    )


def transducer_joint(classes: int, decide: bool = False) -> Any:
    """One step of an RNN-T joint network. With `decide`, Parakeet TDT's choice of a token and a duration follows."""

    def body(sound: Any, text: Any) -> Any:
        sound, text = sound.transpose(1, 2), text.transpose(1, 2)
        sound, text = linear(sound, "sound", 1024, 640), linear(text, "text", 640, 640)
        logits = linear((sound.unsqueeze(2) + text.unsqueeze(1)).relu(), "classes", 640, classes)
        if not decide:
            return logits
        words, durations = logits[..., : classes - 5], logits[..., classes - 5 :]
        best = words.argmax(-1).int()
        return best, words.softmax(-1).gather(-1, best.long().unsqueeze(-1)).squeeze(-1), durations.argmax(-1).int()

    outputs = [ct.TensorType(dtype=dtype) for dtype in ((I32, np.float32, I32) if decide else (np.float32,))]
    return convert(body, [tensor("sound", 1, 1024, 1), tensor("text", 1, 640, 1)], T.iOS17, outputs)
