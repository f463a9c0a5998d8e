"""Random programs with what only the backend on a CPU runs as one call: attention, siblings and chains."""

import torch

from tests.generated.data import Input
from tests.generated.programs import ACTIVATIONS, ARITHMETIC, OTHERS, Program, Writer

# Around the sides of a vector, of a block of queries and of a block of keys.
LENGTHS = (1, 1, 2, 3, 7, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 257)
HEAD_SIZES = (1, 3, 8, 8, 16, 17, 32, 64, 80)

_SDPA = "F.scaled_dot_product_attention"
NATIVE = (
    _SDPA + "({q}, {k}, {v})",
    _SDPA + "({q}, {k}, {v}, {seen})",
    _SDPA + "({q}, {k}, {v}, {seen}, scale=-0.25)",
    _SDPA + "({q}, {k}, {v}, {added})",
    _SDPA + "({q}, {k}, {v}, {added}.masked_fill({seen}, -math.inf))",
    _SDPA + "({q}, {k}, {v}, is_causal=True)",
    _SDPA + "({q}, {few_k}, {few_v}, is_causal=True, enable_gqa=True)",
    _SDPA + "({q}, {few_k}, {few_v}, {seen}, enable_gqa=True)",
    _SDPA + "({q}, {k}[:1], {v}[:1])",
)
SCORES = ("{q} @ {k}.mT", "{q} * 0.25 @ {k}.mT", "torch.einsum('bhid,bhjd->bhij', {q}, {k})")
ON_SCORES = (
    "{h} / math.sqrt(K)",
    "{h} + {added}",
    "{h} * {added}",
    "{h}.masked_fill({seen}, -math.inf)",
    "torch.where({seen}, {h}, torch.finfo({h}.dtype).min / 2)",
    "{h}.masked_fill(torch.ones(M, N).triu(1).bool(), -math.inf)",
    "4 * torch.tanh({h} / 4)",
    "{h}.flip(-1)",
)
SOFTMAXES = (
    *["{h}.softmax(-1)", "{h}.softmax(-1, dtype=torch.float32).to({h}.dtype)"] * 4,
    "{h}.softmax(-2)",
    "{h}.softmax(-1) * 2",
    "{h}.log_softmax(-1)",
)
WEIGHTED = ("{h} @ {v}", "torch.einsum('bhij,bhjd->bhid', {h}, {v})", "{h} @ {v}[..., : (K + 1) // 2]")
AFTER = ("{h}", "{h}.transpose(1, 2).flatten(2)", "{h} + 1")
# Each gives all the heads, from those of one in each group.
REPEATS = (
    "{x}[:, :, None].expand(-1, -1, GROUP, -1, -1).flatten(1, 2)",
    "{x}.repeat_interleave(GROUP, 1)",
    "{x}.repeat(1, GROUP, 1, 1)",
)

SIBLINGS = ("F.linear({a}, {wt}, {row})", "{a} @ {w}", "F.silu({a} @ {w}) * F.linear({a}, {wt})")
SECOND_LAYERS = ("F.linear({h}, {square}.to({h}), {row}.to({h}))", "{h} @ {square}.to({h})")


class AttentionWriter(Writer):
    """Its rows are the batch, the heads and the queries, and its columns are the keys."""

    def draw_sizes(self, largest):
        choice = self.random.choice
        self.group, self.repeat = choice([1, 2, 3]), choice(["{x}"] * 2 + list(REPEATS))
        rows = choice([1, 2]), self.group * choice([1, 2]), choice(LENGTHS)
        return rows, choice(HEAD_SIZES), choice([rows[-1], choice(LENGTHS)])

    def heads(self, count, length, summed=1):
        """They lie as a projection leaves them, or as a cache does."""
        batch = self.rows[0]
        if self.random.random() < 0.5:
            return self.tensor((batch, length, count, self.depth), summed=summed) + ".transpose(1, 2)"
        return self.tensor((batch, count, length, self.depth), summed=summed)

    def mask_shape(self):
        return (*(self.random.choice([1, size]) for size in self.rows), self.columns)

    def __missing__(self, field):
        _, heads, queries = self.rows
        if field == "q":
            return self.heads(heads, queries, self.depth)
        if field in ("few_k", "few_v"):
            return self.heads(heads // self.group, self.columns)
        if field in ("k", "v") and self.repeat == "{x}":
            return self.heads(heads, self.columns)
        if field in ("k", "v"):
            return self.repeat.format(x=self[f"few_{field}"])
        if field == "seen":  # sorted values mask whole rows and whole blocks
            values = self.random.choice(["normal", "sorted", "biased", "cancelling"])
            return self.named(Input(self.mask_shape(), torch.bool, values))
        if field == "added":
            return self.tensor(self.mask_shape(), grad=self.random.random() < 0.1)
        return super().__missing__(field)


def with_attention(random, largest):
    writer = AttentionWriter(random, largest)
    if random.random() < 0.5:
        steps = [NATIVE]
    else:
        writer.trains = random.random() < 0.1  # autograd saves these probabilities, so training takes nothing
        steps = [SCORES, *[ON_SCORES] * random.randint(0, 3), SOFTMAXES, WEIGHTED]
    for templates in (*steps, AFTER):
        writer.statement(templates)
    outputs = [writer["h"], *[writer.any_value()] * (random.random() < 0.1)]
    sizes = f"GROUP, M, K, N = {writer.group}, {writer.rows[-1]}, {writer.depth}, {writer.columns}"
    return Program.written(writer, [sizes], outputs)


def with_links(random, largest):
    """Several layers read one tensor, and some of them feed a second layer."""
    writer, outputs = Writer(random, min(largest, 128)), []
    writer.trains = random.random() < 0.3
    for _ in range(random.randint(1, 5)):
        second = [SECOND_LAYERS] * (random.random() < 0.5 and writer.columns < 200)
        steps = random.choices([ACTIVATIONS, ARITHMETIC, OTHERS], [5, 3, 1], k=random.randint(0, 2))
        at = random.choice([len(steps), random.randint(0, len(steps))])
        for templates in (SIBLINGS, *steps[:at], *second, *steps[at:]):
            writer.statement(templates)
        outputs.append(writer["h"])
    return Program.written(writer, [writer.constants()], [*outputs, *writer.outputs(random.random() < 0.2)])
