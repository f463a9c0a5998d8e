"""Random programs around a product. A program is Python source, to be read when it fails."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

PRODUCTS = (
    "F.linear({a}, {wt}, {row})",
    "F.linear({a}, {wt})",
    "{a} @ {w}",
    "{a} @ {wt}.t() + {row}",
    "torch.matmul({a}, {w}[None])",
    "torch.mm({a}.reshape(M, K), {w}).view(*ROWS, N)",
    "torch.addmm({row}, {a}.reshape(M, K), {w}, beta={c}, alpha={c}).view(*ROWS, N)",
    "torch.addmm({tile}.reshape(M, N), {a}.reshape(M, K), {w}).view(*ROWS, N)",
    "torch.bmm({a}.reshape(1, M, K).expand(2, M, K), {w}.expand(2, K, N))[1].view(*ROWS, N)",
    "torch.einsum('...k,nk->...n', {a}, {wt})",
    "{a} @ {stacked}",
    "(lambda gate, up: F.silu(gate) * up)(*F.linear({a}, {packed}, {packed_row}).chunk(2, -1))",
    "(lambda h: h[..., :N] * F.gelu(h[..., N:]) + h.sum())({a} @ {packed}.t() + {packed_row})",
    "F.relu(F.linear({a}, {wt}, {row})) * F.linear({a}, {wt})",
)
ACTIVATIONS = (
    "F.relu({h})",
    "F.gelu({h})",
    "F.gelu({h}, approximate='tanh')",
    "0.5 * {h} * (1 + torch.erf({h} / math.sqrt(2)))",
    "0.5 * {h} * (1 + torch.tanh(0.7978845608 * ({h} + 0.044715 * {h} ** 3)))",
    "0.5 * {h} * (1 + torch.tanh(0.7978845608 * ({h} + 0.0455 * {h} ** 3)))",
    "F.silu({h})",
    "{h} * torch.sigmoid(1.702 * {h})",
    "F.relu({h}).square()",
    "F.leaky_relu({h}, 0.2)",
    "torch.sigmoid({h})",
    "torch.tanh({h})",
    "F.hardswish({h})",
    "F.mish({h})",
    "F.elu({h})",
)
ARITHMETIC = (
    "{h} + {side}",
    "{side} + {h}",
    "{side} - {h}",
    "torch.add({h}, {side}, alpha={c})",
    "{h} * {side}",
    "{h} / (2 + {side}.abs())",
    "{h} * {c} - 0.25",
    "1 - {h}",
    "-{h}",
    "{h} + {earlier}",
    "{h} * {earlier}",
    "{h} * F.silu(F.linear({a}, {wt}))",
    "{h} + {a} @ {w}",
    "torch.where({mask}, {h}, {side})",
    "{h}.masked_fill({mask}, -2.0)",
    "{h} * {mask}",
    "{h}.clamp(min=-0.3, max=0.7)",
    "torch.maximum({h}, {side})",
    "(1 + {h} * {h}).rsqrt()",
    "{h}.to({dtype})",
    "{h}.type_as({side})",
)
OTHERS = (
    "{h}.reshape(M, N).reshape(*ROWS, N)",
    "{h}.unsqueeze(0).squeeze(0)",
    "{h}.clone()",
    "{h}.detach() + {h}",
    "{h}.flip(-1)",
    "{h} - {h}.sum(-1, keepdim=True)",
    "F.dropout({h}, 0.25)",
    "F.dropout({h}, 0.25, training=False)",
    "{h} + torch.rand(N, dtype={h}.dtype, device={h}.device)",
    "{h} @ {square}.to({h}.dtype)",
    "{h}.relu_()",
    "{h}.add_({side})",
    "{h}.mul_(0.5)",
    "({h}[..., :1].neg_(), {h})[1]",
    "({earlier}.view_as({earlier}).mul_(2), {h})[1]",
    "({frozen}.mul_(2), {h} + {frozen})[1]",
    "({h} + {frozen}, {frozen}.add_(1))[0]",
)
OUTPUTS = (
    "torch.cat([{h}, {earlier}], -1)",
    "{h}",
    "{h}.reshape(M, N)",
    "{h}.reshape(M, N).sum(0)",
    "{h}.reshape(M, N).t()",
    "{h}.detach()",
)


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype
    layout: str
    grad: bool

    def make(self, device):
        shape = self.shape
        padded = (*shape[:-1], 2 * shape[-1] + 1) if shape and self.layout in ("padded", "stepped") else shape
        # Quarters: the first product is exact in every dtype, and often lands right on a kink.
        x = torch.randint(-4, 5, padded) / 4
        x = (x > 0 if self.dtype == torch.bool else x.to(self.dtype)).to(device)
        if self.layout == "transposed" and x.dim() > 1:
            x = x.mT.contiguous().mT
        elif self.layout == "padded" and shape:
            x = x[..., 1 : shape[-1] + 1]
        elif self.layout == "stepped" and shape:
            x = x[..., 1::2]
        return x.requires_grad_(self.grad)


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    inputs: tuple

    def __repr__(self):
        return "\n".join(
            ["", self.source, *(f"# x{index}: {each}" for index, each in enumerate(self.inputs))]
        )

    def function(self):
        namespace = {"torch": torch, "F": F, "math": math}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, device):
        torch.manual_seed(0)
        return tuple(each.make(device) for each in self.inputs)


class Writer(dict):
    """Fills each {field} of a template, adding an input where the field is a tensor."""

    def __init__(self, draw):
        self.draw, self.inputs, self.lines = draw, [], []
        size = st.sampled_from([3, 5, 8, 17, 2, 4, 16, 6, 1, 1, 0])
        self.rows = tuple(draw(st.lists(size, max_size=3).filter(lambda sizes: math.prod(sizes) < 150)))
        self.depth, self.columns = draw(size), draw(size)
        self.dtype, self.trains = draw(st.sampled_from(FLOATS)), draw(st.booleans())
        self["a"] = self.tensor((*self.rows, self.depth))

    def tensor(self, shape, dtype=None, grad=True):
        layout = self.draw(st.sampled_from(["contiguous"] * 4 + ["transposed", "padded", "stepped"]))
        grad = grad and self.trains and self.draw(st.integers(0, 3)) < 3
        self.inputs.append(Input(shape, dtype or self.dtype, layout, grad))
        return f"x{len(self.inputs) - 1}"

    def side_shape(self):
        rows, n = self.rows, self.columns
        partial = [(*rows[1:], n), (*rows[:1], *(1 for _ in rows[1:]), n)]
        return self.draw(st.sampled_from([(n,), (*rows, n), (*rows, 1), (), (1,), *partial]))

    def __missing__(self, field):
        draw, k, n = self.draw, self.depth, self.columns
        shapes = {"w": (k, n), "wt": (n, k), "row": (n,), "tile": (*self.rows, n), "square": (n, n)}
        shapes |= {"stacked": (*self.rows[:-1], k, n), "packed": (2 * n, k), "packed_row": (2 * n,)}
        if field in shapes:
            return self.tensor(shapes[field])
        if field == "side":
            return self.tensor(
                self.side_shape(), draw(st.sampled_from([self.dtype] * 6 + [*FLOATS, torch.float64]))
            )
        if field == "mask":
            return self.tensor(self.side_shape(), torch.bool, grad=False)
        if field == "c":
            return draw(st.sampled_from([1, 2, -0.5, 0]))
        if field == "dtype":
            return draw(st.sampled_from(FLOATS))
        # These two stay the same within one statement.
        if field == "frozen":
            return self.setdefault(field, self.tensor((n,), grad=False))
        return self.setdefault(field, f"h{draw(st.integers(0, len(self.lines) - 1))}")

    def expression(self, templates):
        self.pop("earlier", None), self.pop("frozen", None)
        return self.draw(st.sampled_from(templates)).format_map(self)

    def statement(self, templates):
        self.lines.append(f"h{len(self.lines)} = {self.expression(templates)}")
        self["h"] = f"h{len(self.lines) - 1}"


@st.composite
def programs(draw):
    writer = Writer(draw)
    writer.statement(PRODUCTS)
    for _ in range(draw(st.integers(1, 6))):
        writer.statement(draw(st.sampled_from([ACTIVATIONS, ARITHMETIC, OTHERS])))
    outputs = [writer["h"]]
    for _ in range(draw(st.integers(0, 2))):
        writer["h"] = f"h{draw(st.integers(0, len(writer.lines) - 1))}"
        outputs.append(writer.expression(OUTPUTS))
    sizes = f"ROWS, M, K, N = {writer.rows}, {math.prod(writer.rows)}, {writer.depth}, {writer.columns}"
    header = f"def program({', '.join(f'x{index}' for index in range(len(writer.inputs)))}):"
    body = [sizes, *writer.lines, f"return [{', '.join(outputs)}]"]
    return Program("\n    ".join([header, *body]), tuple(writer.inputs))
