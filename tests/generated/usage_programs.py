"""The programs of `usage`: the forms and sizes at which a shortcut's condition may not hold."""

import math

import torch

from tests.generated import programs
from tests.generated.data import SPARSE, Input
from tests.generated.programs import ACTIVATIONS, BEFORE_A_LOSS, FORMS, GROUPED, PRODUCTS, Program, Writer

PER_ROW = (
    *["F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), reduction='none')"] * 3,
    "F.cross_entropy({h}.reshape(M, N), {labels}.reshape(M), label_smoothing=0.1, reduction='none')",
    "{h}.reshape(M, N).log_softmax(-1).gather(1, {labels}.reshape(M, 1).clamp(min=0))[:, 0]",
    "{h}.reshape(M, N).logsumexp(-1)",
    "-({h}.softmax(-1) * {h}.log_softmax(-1)).sum(-1).reshape(M)",
    "-(F.linear({teacher}, {teachers}).softmax(-1) * {h}.log_softmax(-1)).sum(-1).reshape(M)",
    "F.kl_div({h}.log_softmax(-1), F.linear({teacher}, {teachers}).softmax(-1), reduction='none')"
    ".sum(-1).reshape(M)",
    "-({targets} * {h}.log_softmax(-1)).sum(-1).reshape(M)",
    "F.cross_entropy(({h} + {targets}).reshape(M, N), {labels}.reshape(M), reduction='none')",
)
# Each makes one number of each row again. {z} are the logits.
TAILS = (
    "torch.where({keep}, {h}, {h}.detach())",
    "torch.where({keep}, {h}, 0)",
    "{h}.masked_fill(~{keep}, 1)",
    "{h} * {keep}",
    *["{h} * {factors}"] * 2,
    "{h} * {factor}",
    "{h} * {keep} + {h}.detach() * 0.5",
    "{h} * {keep} + {h}.detach().mean()",
    "{h} * {keep} + ({h} > 1.1)",
    "{h} * {keep} + ({h} * 1.7).long()",
    "{h} * {keep} + {z}.reshape(M, N).detach().amax(-1)",
    "{h} * {keep} + ({z}.reshape(M, N).argmax(-1) == 0)",
    "{h} * ({h}.detach() > 1.1)",
    "{h} * {h}.detach()",
    "{h} / (1 + {factors})",
    "{h} + {factors}",
    "{h} - {h}.detach()",
    "{h}.square()",
)
ENDS = (
    *["{h}.sum()", "{h}.mean()"] * 2,
    "{h}[: M // 3 + 1].sum()",
    "({h} * {keep}).sum() / {keep}.sum().clamp(min=1)",
    "{h}",
)
EXTREMES = (
    "{h}.amax(-1)",
    "{h}.amin(-1)",
    "{h}.amax()",
    "{h}.max()",
    "{h}.median()",
    "{h}.median(-1).values",
    "{h} - {h}.amax(-1, keepdim=True)",
    "{h}.new_zeros(3, N).index_reduce(0, torch.arange(M) % 3, {h}.reshape(M, N), 'amax', include_self=False)",
)
# With eight experts, most programs have fewer rows than groups.
_ENDS = "({labels}.reshape(M, 1) % 8 <= torch.arange(8)).sum(0).int()"
_EXPERTS = "F.grouped_mm({a}.reshape(M, K).contiguous(), {wide_experts}.contiguous(), offs=%s)"
EXPERTS = (
    f"(lambda h: F.silu(h[:, ::2]) * (h[:, 1::2] + 1))({_EXPERTS % _ENDS}).view(*ROWS, N)",
    f"F.glu({_EXPERTS % _ENDS}).view(*ROWS, N)",
    f"F.gelu({_EXPERTS % _ENDS})[:, :N].reshape(*ROWS, N)",
    "F.gelu(F.grouped_mm({a}.reshape(M, K).contiguous(), {w}[None].contiguous(), "
    f"offs={_ENDS}[-1:])).view(*ROWS, N)",
)
BACKWARDS_ORDER = "[[1, 0, 2, 3, 5, 4, 6, 7]]"
BACKWARDS = f"F.silu({_EXPERTS % (_ENDS + BACKWARDS_ORDER)})[:, :N].reshape(*ROWS, N)"
# On an image with as many channels as pixels in a row, a Linear and a convolution have the same shapes.
ON_IMAGES = ("F.linear({a}, {wt})", "F.linear({a}, {wt}, {row})", *["F.conv2d({a}, {filters})"] * 2)
BESIDE = (
    "F.silu({p}) * {q}",
    "{p} * F.gelu({q})",
    "F.relu({p} + {q})",
    "torch.sigmoid({p})",
    "{a} + {p}.tanh()",
)
AFTER_IMAGES = (
    "{h}",
    "F.conv2d({h}, {window}, padding=1)",
    "F.conv2d({h}, {window}, padding=1).view(ROWS[0], -1)",
    "F.conv2d({h}, {window}, padding=1).permute(0, 2, 3, 1).view(ROWS[0], -1)",
)
FAMILIES = {"tails": 6, "chains": 3, "heads": 2, "extremes": 2, "experts": 2, "images": 2}
_TINY = (0, 1, 1, 1, 2, 3, 8, 9)


class UsageWriter(Writer):
    """`more` adds rows, and leaves every other draw as it is."""

    def __init__(self, random, family, more):
        self.family, self.more = family, more
        products = {"experts": GROUPED, "chains": random.choice([PRODUCTS, FORMS])}.get(family, PRODUCTS)
        super().__init__(random, 64, products)

    def draw_sizes(self, largest):
        random = self.random
        rows, k, n = programs.sizes(random, largest)
        if self.family == "images":
            k = n = random.choice([1, 1, 2, 8])
            rows = random.choice([1, 2]), k, random.choice([1, 3])
        elif self.family == "experts" or random.random() < 0.2:
            rows, k, n = (
                tuple(random.choice(_TINY) for _ in rows or "1"),
                random.choice(_TINY),
                random.choice(_TINY),
            )
        elif self.family == "tails":  # enough rows for a head to leave some out
            rows, n = (*rows[:-1][:1], random.choice([7, 9, 16, 33])), max(n, 2)
        *leading, last = rows or (1,)
        return (*leading, last + self.more), k, n

    def __missing__(self, field):
        choice, m, k, n = self.random.choice, math.prod(self.rows), self.depth, self.columns
        frozen = {"teacher": (*self.rows, k), "teachers": (n, k), "targets": (*self.rows, n)}
        weights = {"wide_experts": (8, k, 2 * n), "filters": (k, k, 1, 1), "window": (4, k, 3, 3)}
        if field in frozen:
            return self.tensor(frozen[field], grad=False)
        if field in weights:
            return self.tensor(weights[field], summed=k)
        if field in ("factors", "factor"):
            shape, trains = (m,) * (field == "factors"), self.trains and self.random.random() < 0.6
            return self.named(Input(shape, self.dtype, choice(list(SPARSE)), grad=trains))
        if field == "keep":
            return self.setdefault(field, self.named(Input((m,), torch.bool, "some zeros")))
        if field in ("p", "q"):
            return choice(ON_IMAGES).format_map(self)
        return super().__missing__(field)

    def tails(self):
        self.columns = max(self.columns, 1)
        self.statement(self.products[:4])
        for _ in range(self.random.random() < 0.3):
            self.statement(BEFORE_A_LOSS)
        self["z"] = self["h"]
        self.statement(PER_ROW)
        for _ in range(self.random.choice([0, 1, 1, 1, 2])):
            self.statement(TAILS)
        return [self.expression(ENDS), *[self["z"]] * (self.random.random() < 0.1)]

    def chains(self):
        return self.chain()

    def heads(self):
        return self.head()

    def extremes(self):
        self.statement(self.products)
        self.statement(ACTIVATIONS)
        return [self.expression(EXTREMES)]

    def experts(self):
        self.statement(self.random.choice([EXPERTS] * 6 + [GROUPED] * 3 + [[BACKWARDS]]))
        for _ in range(self.random.randint(0, 1)):
            self.statement(ACTIVATIONS)
        return [self["h"]]

    def images(self):
        layout = self.random.choice(["channels last"] * 3 + ["contiguous"])
        self.inputs[0] = Input(**vars(self.inputs[0]) | {"layout": layout})
        self.statement(BESIDE)
        return [self.expression(AFTER_IMAGES)]


def write(random, family, more=0):
    writer = UsageWriter(random, family, more)
    outputs = getattr(writer, family)()
    sizes = f"ROWS, K, N = x0.shape[:-1], {writer.depth}, {writer.columns}", "M = math.prod(ROWS)"
    return Program.written(writer, sizes, outputs)
