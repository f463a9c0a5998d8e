"""Random programs with hand-written int8 layers. Some only look like a form that a kernel loads."""

import torch

from fusepass.epilogue.int8 import quantised
from fusepass.ops.calls import read_call
from fusepass.ops.gemm import OVERLOADS
from fusepass.testing.reference import Tape
from tests.generated.data import FOR_ROWS, INTEGERS, Input
from tests.generated.programs import ACTIVATIONS, ARITHMETIC, FLOATS, OTHERS, Program, Writer, sizes

SEEN = (*["x"] * 4, *["x.float()"] * 3, "x.detach()", "x.half()", "x * 0.3", "x.bfloat16().float()")
LARGEST = (
    *["x.abs().amax(-1, keepdim=True)"] * 3,
    "x.abs().max(-1, keepdim=True).values",
    "x.abs().max(dim=x.dim() - 1)[0].unsqueeze(-1)",
    "x.abs().amax(-1)[..., None].float()",
    "torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))",
    "torch.max(-x.min(-1, keepdim=True)[0].clamp(max=0), x.max(-1, keepdim=True)[0].clamp(min=0))",
    "x.amax(-1, keepdim=True).abs()",
    # None of these is an extreme of the row itself.
    "x.abs().amax().expand(*x.shape[:-1], 1)",
    "(x.abs().amin(-1, keepdim=True) + 1)",
    "x[..., ::2].abs().amax(-1, keepdim=True)",
    "x.flip(0).abs().amax(-1, keepdim=True)",
    "(x.mT if x.shape[-2:] == (k, k) else x).abs().amax(-1, keepdim=True)",
    "x.abs().amax(-2 if x.shape[-2:] == (k, k) else -1)[..., None]",
)
SCALES = (
    "{largest}.clamp(min=0.01) / 127",
    "({largest} / 127.5).clamp_min(2**-12)",
    "{largest}.clamp(0.01, 4) * (1 / 127)",
    "{largest} / 127 + 2**-12",
    "{largest} / 127 + 1e-4",
    "{largest}.div(127).clamp_(min=1e-4)",
    "torch.where({largest} > 0.01, {largest} / 127, 1.0)",
    "{one}.to(x.dtype).expand(*x.shape[:-1], 1)",
)
DIVIDED = (
    *["x / s"] * 3,
    *("x * (1 / s)", "x * s.reciprocal()", "(1.0 / s) * x", "x.float() / s", "x / s.float()"),
    "x / (s.mT if x.shape[-2:] == (k, k) else s)",
    "x / (s[..., 0] if x.shape[-2:] == (k, k) else s)",
)
ROUNDED = (
    *["({divided}).round().clamp(-127, 127)", "torch.clamp(torch.round({divided}), -128, 127)"] * 2,
    "({divided}).clamp(-128, 127).round()",
    "({divided}).round_().clamp_(-127, 127)",
    "({divided}).round().clamp(-7, 7).to(torch.int32)",
    "({divided} + 0.5).floor().clamp(-128, 127)",
)
SYMMETRIC = "s, z = {scale}, None; q = {rounded}"
ASYMMETRIC = (
    "low, high = {extremes}; s = ((high - low) / 255).clamp(min=2**-12); "
    "z = (-128 - (low / s).round()).clamp(-128, 127){stored}; q = (({divided}).round() + z).clamp(-128, 127)"
)
EXTREMES = (
    "x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)",
    "x.min(-1, keepdim=True).values, x.max(-1, keepdim=True).values",
    "x.aminmax(dim=-1, keepdim=True)",
)
SUMS = (
    *["torch._int_mm(q, w)"] * 6,
    *["torch._int_mm((q.int() + 128).to(torch.uint8), w) - w.sum(0, True, dtype=torch.int32) * 128"] * 2,
    "torch._int_mm((q.int() + 127).to(torch.uint8), w) - w.sum(0, True, dtype=torch.int32) * 128",
    "torch._int_mm((q.int() + 128).to(torch.uint8), w) - w.flip(1).sum(0, True, dtype=torch.int32) * 128",
    "torch._int_mm(q, w) // 3",
    "torch._int_mm(q, w).to(torch.int16)",
)
RESCALED = (
    *("y * s * {column}", "y.float() * s * {column}", "y.float() * (s * {column})", "y * s.float() * {one}"),
    *("(y.float() * s).to(x.dtype) * {column}", "y.bfloat16() * {column} * s", "y / (1 / s.float()) / 4096"),
    "y.float() * (s.t() if len(s) == n else s) * {column}",
)
SHIFTED = (
    "y.float() - z.float() * w.sum(0).float()",
    "y - z.int() * w.sum(0, dtype=torch.int32)",
    "y.float() - z * w.float().sum(0, keepdim=True)",
)
# Each makes the floats of `w`, which has the shape (r, c).
WIDENED = (
    "w.to(x.dtype) * {whole}",
    *("w.to(x.dtype) * {by_row}", "{by_column} * w", "w.float() * {by_row}", "w.half() * {by_column}"),
    *("(w.to(x.dtype) - {zero_row}) * {by_row}", "(w.int() - {zero_row}.int()).float() * {by_row}"),
    "((w.view(r, -1, g).to(x.dtype) - {zero_group}) * {by_group}).view(r, c)",
    "((w.view(r, -1, g).float() - {zero_group}.float()) * {by_group}).flatten(1)",
    *["(w.reshape(r, -1, g) * {by_group}).reshape(r, c)"] * 2,
    "(w.reshape(-1, g).float() * {by_group}.reshape(-1, 1)).view(r, c)",
    "(w.t().reshape(-1, g, r).to(x.dtype) * {by_group}.permute(1, 2, 0)).reshape(c, r).t()",
    "w * {by_group}[..., 0].repeat_interleave(g, 1)",
    # The rest are near misses.
    *("(w - {zero_row}) * {by_row}", "(w - {zero_row}).to(x.dtype) * {by_row}"),
    *("({zero_row}.float() - w) * {by_row}", "(w.float() - {zero_row}) * {by_column}"),
    *("(w.float() - {zero_row}.to(torch.uint8)) * {by_row}", "w.to(torch.uint8).float() * {by_row}"),
    *("torch.sub(w.float(), {zero_row}, alpha=2) * {by_row}", "w.float() * {by_row} * 0.3"),
    *("(w * 2).float() * {by_row}", "(w.float() * {by_row}).bfloat16().float()"),
    "(w.view(r, g, -1) * {by_group}.mT).view(r, c)",
    "(w.view(c, r).float() * {by_column}[:, None]).view(r, c)",
    "(w.float() * {by_row}).reshape(c, r).t()",
    "w.float() * ({by_row}.t() if r == c else {by_row})",
    "(w.float() * {by_row}, w.add_(1))[0]",
    "(lambda f: (f[:1].neg_(), f)[1])(w.float() * {by_row})",
    "(lambda s: (w.float() * s, s.mul_(2))[0])({by_row}.detach().clone())",
)
MULTIPLIED = (*["y = {linear}"] * 8, "y = {linear}; w.neg_()")
LAYERS = (
    *["{layer}({a})", "{layer}({a}) + {row}"] * 2,
    "F.silu({layer}({a})) * {layer}({a})",
    "F.gelu({layer}({a}) + {row}) * ({layer}({a}) + {row})",
    "F.silu({layer}({a})) * F.linear({a}, {wt})",
    "(lambda gate, up: F.silu(gate) * up)(*{double}({a}).chunk(2, -1))",
    "(lambda h: F.silu(h[..., ::2]) * h[..., 1::2])({double}({a}) + {packed_row})",
    "{second}(F.gelu({layer}({a}) + {row}))",
    "{second}(F.silu({layer}({a})) * {layer}({a}))",
    "{layer}({a}) + ({a} @ {down}) @ {up} * {c}",
    "F.silu({layer}({a}) + ({a} @ {down}) @ {up}) * ({layer}({a}) + ({a} @ {down}) @ {up})",
    "{layer}({a}).relu() + {layer}({a}).tanh() + {layer}({a})",
)
CHOICES = {"largest": LARGEST, "scale": SCALES, "divided": DIVIDED, "rounded": ROUNDED, "extremes": EXTREMES}
CHOICES |= {"stored": ("", ".to(torch.int8)", ".int()")}
EXACT = "# It quantises only what it is given."


class Int8Writer(Writer):
    def __init__(self, random, largest):
        super().__init__(random, largest, LAYERS)
        self.definitions, self.is_integer, self.is_exact = [], random.random() < 0.55, True
        self.trains = random.random() < (0.2 if self.is_integer else 0.6)
        self.inputs.clear()
        values = random.choice([*FOR_ROWS, *self.kinds[:2]])
        layout = random.choice(["contiguous"] * 4 + ["transposed", "padded", "stepped"])
        grad = self.trains and not self.is_integer
        self["a"] = self.named(Input((*self.rows, self.depth), self.dtype, values, 1, layout, grad))
        self.quantiser = self.way = None

    def draw_sizes(self, largest):
        rows, k, n = sizes(self.random, largest)
        square = self.random.choice([4, 16, 33])  # only then does a broadcast along the wrong axis run
        deep = (self.random.choice([1, 3, 20]),), min(self.random.choice([1100, 4100]), 2 * largest), 9
        grouped = rows, self.random.choice([32, 64, 96]), max(n % 100, 1)
        return self.random.choice([(rows, k or 1, n or 1), grouped] * 2 + [((square,), square, square), deep])

    def integers(self, shape):
        # With no stride of 1, PyTorch's own `_int_mm` rounds a sum that passes 2**24.
        layout = self.random.choice(
            ["contiguous"] * 6 + ["padded", "stepped" if max(shape) < 500 else "padded"]
        )
        return self.named(Input(shape, torch.int8, self.random.choice(list(INTEGERS)), 1, layout))

    def scales(self, shape):
        dtype = self.random.choice([self.dtype] * 6 + list(FLOATS))
        scale = 2.0 ** -(6 + self.size[0].bit_length() // 2)
        grad = self.trains and self.random.random() < 0.15
        return self.named(Input(shape, dtype, "biased", scale, grad=grad))

    def __missing__(self, field):
        k, n = self.depth, self.columns
        if size := {"layer": (k, n), "double": (k, 2 * n), "second": (n, n)}.get(field):
            self.is_exact &= field != "second"
            return self.layer(*size)
        if field in CHOICES:
            return self.random.choice(CHOICES[field]).format_map(self)
        if field in ("one", "column"):
            return self.scales(self.size[1:] * (field == "column"))
        kind, _, block = field.partition("_")
        if field == "whole" or kind in ("by", "zero"):
            r, c, g = self.matrix
            shape = {"row": (r, 1), "column": (c,), "group": (r, c // g, 1), "": ()}[block]
            return self.integers(shape) if kind == "zero" else self.scales(shape)
        return super().__missing__(field)

    def layer(self, k, n):
        """Defines one. Most of a program's layers are alike, as a gate needs them to be."""
        self.size, name = (k, n), f"layer{len(self.definitions)}"
        if not self.way or self.random.random() < 0.1:
            self.way = self.random.getrandbits(32)
        choose = type(self.random)(self.way).choice
        lines = self.of_integers(k, n, choose) if self.is_integer else self.of_floats(k, n, choose)
        self.definitions.append("\n        ".join([f"def {name}(x):", f"k, n = {k}, {n}", *lines]))
        return name

    def of_integers(self, k, n, choose):
        form = choose([SYMMETRIC] * 5 + [ASYMMETRIC] * 3 + ["given"])
        if form == "given":
            q = self.integers((*self.rows, k))
            quantiser = f"q, s, z = {q}, x[..., :1].abs() / 64 + 0.01, None"
        else:
            if not self.quantiser or self.quantiser[0] != self.way:
                self.quantiser = self.way, f"x = {choose(SEEN)}; {form.format_map(self)}"
            quantiser = self.quantiser[1]
        weight = f"{self.integers((n, k))}.t()" if choose([0, 1, 1]) else self.integers((k, n))
        flattened = choose(["", ".reshape(-1, k)"])
        return [
            f"dtype, rows, w, x = x.dtype, x.shape[:-1], {weight}, x.detach(){flattened}",
            quantiser,
            "q, s = q.to(torch.int8).reshape(-1, k).contiguous(), s.reshape(-1, 1)",
            f"y = {choose(SUMS)}",
            *[f"z = z.reshape(-1, 1); y = {choose(SHIFTED)}"] * (form == ASYMMETRIC),
            f"return ({choose(RESCALED).format_map(self)}).to(dtype).reshape(*rows, n)",
        ]

    def of_floats(self, k, n, choose):
        r, c, linear = choose([(n, k, "F.linear(x, f)"), (n, k, "x @ f.t()"), (k, n, "x @ f")])
        g = choose([size for size in (1, 2, 3, 8, 16, 32, 32, c) if c % size == 0][-4:])
        self.matrix, self["linear"] = (r, c, g), linear
        widened = choose([*WIDENED, *["w"] * 6])
        after = f" * {self['column']}.to(x.dtype)" * (widened == "w")
        return [
            f"r, c, g, w = {r}, {c}, {g}, {self.integers((r, c))}",
            f"f = ({widened.format_map(self)}).to(x.dtype)",
            choose(MULTIPLIED).format_map(self),
            f"return y{after}",
        ]


def write(random, largest):
    writer = Int8Writer(random, largest)
    fitting = [each for each in LAYERS if "second" not in each or writer.columns < 200]
    writer.statement(fitting)
    for _ in range(random.randint(0, 2)):
        writer.statement(random.choices([ACTIVATIONS, ARITHMETIC, OTHERS], [3, 3, 1])[0])
    outputs = [writer["h"], *writer.outputs(random.random() < 0.2)]
    return Program.written(
        writer, [*[EXACT] * writer.is_exact, writer.constants(), *writer.definitions], outputs
    )


class _Integers(Tape):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._int_mm.default:
            shift = 128 * (args[0].dtype == torch.uint8)
            self.found.append((args[0].int() - shift).to(torch.int8))
        elif func in OVERLOADS and (prologue := read_call(args).epilogue.prologue):
            self.found.append(quantised(prologue, args[0])[0])
        return func(*args, **(kwargs or {}))


def integers_of(question, model):
    """The rows of each integer product. In 16 bits, no tolerance would notice that a few are off by one."""
    question.run(model, tape := _Integers())
    return tape.found
