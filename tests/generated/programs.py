"""Random programs around a product. A program is Python source, to be read when it fails."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fusepass.epilogue.philox import uniform
from tests.generated.data import EXACT, LABELS, VALUES, Input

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
    "F.silu(({a} @ {w}).clamp(max=1)) * (({a} @ {w}).clamp(-3, 3) + 1)",
    "F.relu(F.linear({a}, {wt}, {row})) * F.linear({a}, {wt})",
)
# What today's layers have in a product's place.
_ENDS = "({labels}.reshape(M, 1) % 3 <= torch.arange(3, device={a}.device)).sum(0).int()"
_ROWS = "{a}.reshape(M, K).contiguous()"
_IMAGE = "{a}.reshape(1, M, 1, K).contiguous().permute(0, 3, 1, 2)"
FORMS = (
    "F.linear({a}, {wt}, {row}) + ({a} @ {down}) @ {up} * {c}",
    "({a} @ {down}) @ {up} - {a} @ {w}",
    "({a} @ {w} + ({a}.float() @ {down}.float()) @ {up}.float() * {c}).to({a}.dtype)",
    "{a} @ {w} + (F.dropout({a}, 0.25) @ {down}) @ {up} + ({a} @ {down}) @ {up}",
    "({a} @ {w} + ({a} @ {down}) @ {up}) * {row}",
    "F.silu({a} @ {w} + ({a} @ {down}) @ {up}) * (F.linear({a}, {wt}) + ({a} @ {down}) @ {up} * {c})",
    "{a} @ {w} + {a}.flip(-1) @ {w} + F.linear({a}, {wt}, {row})",
    "(lambda h: F.silu(h[..., ::2]) * (h[..., 1::2] + 1))(F.linear({a}, {packed}, {packed_row}))",
    "(lambda h: h[..., ::2].clamp(max=1) * h[..., 1::2] + h.sum())({a} @ {packed}.t())",
    "F.glu(F.linear({a}, {packed}, {packed_row}))",
    "F.conv2d(" + _IMAGE + ", {wt}[..., None, None], {row}).permute(0, 2, 3, 1).reshape(*ROWS, N)",
    "F.gelu(F.conv2d(" + _IMAGE + ", {wt}[..., None, None])).permute(0, 2, 3, 1).reshape(*ROWS, N)",
)
GROUPED = (
    "F.grouped_mm(" + _ROWS + ", {experts}.contiguous(), offs=" + _ENDS + ").view(*ROWS, N)",
    "F.grouped_mm(" + _ROWS + "[{labels}.reshape(M) % M], {experts}.mT.contiguous().mT, offs=" + _ENDS + ")"
    ".view(*ROWS, N)",
    "F.glu(F.grouped_mm(" + _ROWS + ", torch.cat([{experts}, {experts}], -1), offs=" + _ENDS + "))"
    ".view(*ROWS, N)",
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
    "F.hardtanh({h})",
    "F.relu6({h})",
    "F.hardsigmoid({h})",
    "F.softplus({h})",
    "{h} * ({h} + 3).clamp(0, 6) / 6",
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
    "{h}.clamp(min=0)",
    "{h}.clamp(-1, 3)",
    "{h}.abs()",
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
BEFORE_A_LOSS = (
    "{h}.float()",
    "{h} / 2",
    "{h} + {row}",
    "{h} * {side}",
    "30 * torch.tanh({h} / 30)",
    "{h}.masked_fill({mask}, -30.0)",
)
LOSSES = (
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), reduction={reduction})",
    *["{other_head}"] * 2,
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), label_smoothing=0.1, reduction={reduction})",
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), {fixed}.to({h}).exp(), reduction={reduction})",
    "F.cross_entropy({h}.reshape(M, N)[:-1], {labels}.reshape(M)[1:], reduction={reduction})",
    "F.cross_entropy({h}.reshape(1, M, N).transpose(1, 2), {labels}.reshape(1, M), reduction={reduction})",
    "F.nll_loss({h}.log_softmax(-1).reshape(M, N), {labels}.reshape(M), reduction={reduction})",
    "{h}.log_softmax(-1).gather(-1, {labels}.clamp(min=0)[..., None])",
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M)) + 0.1 * {h}.logsumexp(-1).square().mean()",
    # With every label ignored, the loss gets an upstream gradient of 0 / 0.
    "(lambda y: torch.where((y >= 0).any(), F.cross_entropy({h}.reshape(M, N), y, reduction='sum')"
    " / (y >= 0).sum(), 0.0))({labels}.reshape(M))",
    "{h}.softmax(-1)",
    "{h}.log_softmax(-1)",
)
OTHER_HEADS = (
    "-({h}.softmax(-1) * {h}.log_softmax(-1)).sum(-1)",
    "(lambda p: (p.exp() * p).sum(-1).mean())({h}.float().log_softmax(-1))",
    "(F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), reduction='none')"
    " * torch.arange(M).to({h})).sum()",
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M)) + ({h}.softmax(-1) * {h}).detach().sum()",
    "F.cross_entropy({h}.reshape(M, N), {tile}.to({h}).softmax(-1).reshape(M, N), reduction={reduction})",
    "F.cross_entropy({h}.reshape(M, N)[:, : max(N - 2, 1)], {labels}.reshape(M).clamp(max=max(N - 3, 0)))",
    "F.kl_div({h}.log_softmax(-1), {tile}.to({h}).softmax(-1), reduction='sum')",
    "F.kl_div({h}.log_softmax(-1), ({h} / 2).log_softmax(-1), reduction='none', log_target=True).sum(-1)",
    "{h}.softmax(-1).max(-1).values",
    "{h}.reshape(M, N).log_softmax(-1)[torch.arange(M), {labels}.reshape(M).clamp(min=-1)].mean()",
    "{h}.log_softmax(-1).take_along_dim({labels}[..., None].clamp(min=0), -1)",
    "torch.distributions.Categorical(logits={h}, validate_args=False).log_prob({labels}.clamp(min=0))",
    "torch.cat([z.logsumexp(-1) for z in {h}.reshape(M, N).split(max(M // 3, 1))]).sum()",
)

SMALL = (3, 5, 8, 17, 2, 4, 16, 6, 1, 1, 7, 9, 12, 13, 0)
# The sides of every tile, block and chunk, and the sizes at which a product takes another route.
EDGES = (8, 16, 24, 32, 48, 64, 128, 256, 384, 512, 768, 1024, 2048)
MOST_ELEMENTS = 40_000  # of one matrix


def dropout(x):
    """In eager too, it has the mask that Inductor draws for a graph's only dropout."""
    if torch.compiler.is_compiling():
        return F.dropout(x.contiguous(), 0.25)
    seed = torch.randint(-(2**63), 2**63 - 1, (1,), device=x.device)
    return x.contiguous() * (uniform(seed, 1, x.numel()).view(x.shape) > 0.25) * (1 / 0.75)


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    inputs: tuple
    seed: int

    @staticmethod
    def written(writer, sizes, outputs):
        header = f"def program({', '.join(f'x{index}' for index in range(len(writer.inputs)))}):"
        body = [*sizes, *writer.lines, f"return [{', '.join(outputs)}]"]
        return Program("\n    ".join([header, *body]), tuple(writer.inputs), writer.random.getrandbits(32))

    def __repr__(self):
        return "\n".join([self.source, *(f"# x{index}: {each}" for index, each in enumerate(self.inputs))])

    def function(self):
        namespace = {"torch": torch, "F": F, "math": math, "dropout": dropout}
        exec(self.source, namespace)
        return namespace["program"]

    def values(self, device):
        """Contiguous tensors, for `taking_values`."""
        torch.manual_seed(self.seed)
        return tuple(each.make(device) for each in self.inputs)

    def taking_values(self, function):
        return lambda *values: function(*map(Input.lay_out, self.inputs, values))

    def arguments(self, device):
        laid_out = map(Input.lay_out, self.inputs, self.values(device))
        return tuple(x.detach().requires_grad_(x.requires_grad) for x in laid_out)


def sizes(random, largest):
    """The rows, as a shape, then the depth and the columns."""
    edges = [edge for edge in EDGES if edge <= largest]
    while True:
        m, k, n = (
            random.choice(edges) + random.choice([-1, 0, 1])
            if random.random() < 0.3
            else random.choice(SMALL)
            for _ in range(3)
        )
        rows = random.choice([(m,), (m,), (m,), (2, m), (m, 3), (1, m), (2, 1, m), (3, m, 2), ()])
        m = math.prod(rows)
        if max(m * k, k * n, m * n) <= MOST_ELEMENTS:
            return rows, k, n


class Writer(dict):
    """Fills each {field} of a template, adding an input where the field is a tensor."""

    narrows = False  # whether weights are in fp32 and cast, as under autocast

    def __init__(self, random, largest, products=PRODUCTS):
        self.random, self.inputs, self.lines = random, [], []
        self.rows, self.depth, self.columns = self.draw_sizes(largest)
        self.dtype, self.trains = random.choice(FLOATS), random.random() < 0.75
        self.products, self.rank = products, 1 + self.depth % 5
        if products is GROUPED:  # PyTorch compiles no other grouped product
            self.depth, self.columns = (size // 8 * 8 + 8 for size in (self.depth, self.columns))
            self.dtype = torch.bfloat16
        # Kinks are met only if all inputs are exact.
        self.kinds = random.choice([[kind] for kind in VALUES] + [EXACT, list(VALUES)])
        self["a"] = self.tensor((*self.rows, self.depth))

    def draw_sizes(self, largest):
        return sizes(self.random, largest)

    def constants(self):
        return f"ROWS, M, K, N = {self.rows}, {math.prod(self.rows)}, {self.depth}, {self.columns}"

    def tensor(self, shape, dtype=None, grad=True, summed=1):
        """A weight is scaled by a power of two, so that a sum of `summed` terms saturates no activation."""
        layout = self.random.choice(["contiguous"] * 4 + ["transposed", "padded", "stepped"])
        grad = grad and self.trains and self.random.random() < 0.75
        values = self.random.choice(self.kinds)
        root = 1 if values in ("sorted", "biased", "cancelling") else 2
        scale = 2.0 ** -(max(summed.bit_length() - 4, 0) // root)
        return self.named(Input(shape, dtype or self.dtype, values, scale, layout, grad))

    def named(self, tensor):
        self.inputs.append(tensor)
        return f"x{len(self.inputs) - 1}"

    def side_shape(self):
        rows, n = self.rows, self.columns
        partial = [(*rows[1:], n), (*rows[:1], *(1 for _ in rows[1:]), n)]
        return self.random.choice([(n,), (*rows, n), (*rows, 1), (), (1,), *partial])

    def __missing__(self, field):
        choice, k, n = self.random.choice, self.depth, self.columns
        weights = {"w": (k, n), "wt": (n, k), "stacked": (*self.rows[:-1], k, n), "packed": (2 * n, k)}
        weights |= {"down": (k, self.rank), "experts": (3, k, n)}
        shapes = {"up": (self.rank, n), "row": (n,), "tile": (*self.rows, n), "packed_row": (2 * n,)}
        numbers = {"c": [1, 2, -0.5, 0], "dtype": FLOATS, "reduction": ["'mean'", "'sum'"] * 2 + ["'none'"]}
        if field in numbers:
            return choice(numbers[field])
        if field in weights and self.narrows:
            return f"{self.tensor(weights[field], torch.float32, summed=k)}.to({self.dtype})"
        if field in weights:
            return self.tensor(weights[field], summed=k)
        if field in shapes:
            return self.tensor(shapes[field])
        if field == "other_head":
            return self.expression(OTHER_HEADS)
        if field == "square":
            return self.tensor((n, n), summed=n)
        if field == "fixed":
            return self.tensor((n,), grad=False)
        if field == "side":
            return self.tensor(self.side_shape(), choice([self.dtype] * 6 + [*FLOATS, torch.float64]))
        if field == "mask":
            return self.tensor(self.side_shape(), torch.bool, grad=False)
        if field == "labels":
            return self.named(Input(self.rows, torch.int64, choice(list(LABELS)), n))
        # These two stay the same within one statement.
        if field == "frozen":
            return self.setdefault(field, self.named(Input((n,), self.dtype, choice(self.kinds))))
        return self.setdefault(field, self.any_value())

    def any_value(self):
        return f"h{self.random.randrange(len(self.lines))}"

    def expression(self, templates):
        self.pop("earlier", None), self.pop("frozen", None)
        stacked = math.prod(self.rows[:-1]) * self.depth * self.columns
        large = [
            field
            for field, size in {"{square}": self.columns**2, "{stacked}": stacked}.items()
            if size > MOST_ELEMENTS
        ]
        fitting = [each for each in templates if not any(field in each for field in large)]
        return self.random.choice(fitting).format_map(self)

    def statement(self, templates):
        self.lines.append(f"h{len(self.lines)} = {self.expression(templates)}")
        self["h"] = f"h{len(self.lines) - 1}"

    def chain(self):
        """Writes the statements of a plain program, and gives its outputs."""
        self.statement(self.products)
        for _ in range(self.random.randint(1, 6)):
            self.statement(self.random.choice([ACTIVATIONS, ARITHMETIC, OTHERS]))
        return [self["h"], *self.outputs(self.random.randint(0, 2))]

    def head(self):
        """The same for one that ends in a loss."""
        self.columns = max(self.columns, 1)
        self.statement(self.random.choice([self.products[:4]] * 4 + [self.products]))
        for _ in range(self.random.randint(0, 2)):
            self.statement(self.random.choice([BEFORE_A_LOSS] * 6 + [ACTIVATIONS, ARITHMETIC, OTHERS]))
        return [self.expression(LOSSES), *self.outputs(self.random.random() < 0.15)]

    def dropping(self):
        """The same for one whose only random numbers are those of a dropout."""
        self.statement([each for each in self.products if "dropout" not in each])
        steps = [self.random.choice([ACTIVATIONS, ARITHMETIC]) for _ in range(self.random.randint(0, 3))]
        steps.insert(self.random.randint(0, len(steps)), ["dropout({h})"])
        for templates in steps:
            self.statement(templates)
        return [self["h"], *self.outputs(self.random.randint(0, 1))]

    def outputs(self, count):
        for _ in range(count):
            self["h"] = self.any_value()
            yield self.expression(OUTPUTS)


def write(random, with_loss, largest, forms=False, drops=False, narrows=False):
    writer = Writer(random, largest, random.choice([FORMS] * 3 + [GROUPED]) if forms else PRODUCTS)
    writer.narrows = narrows
    outputs = writer.dropping() if drops else writer.head() if with_loss else writer.chain()
    return Program.written(writer, [writer.constants()], outputs)
