"""The self-checks of kernels that do more than one product: attention, and products that run as one call."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusepass.runtime import attention
from fusepass.runtime.attention import Call, Form
from fusepass.runtime.links import Link
from fusepass.runtime.problem import Layout, Matrix, Problem, Size
from fusepass.runtime.target import Algo, Composite, target_of
from fusepass.runtime.verdicts import samples

# Each ends inside a vector, and the lengths just past a block.
_BATCH, _HEADS, _KEY_HEADS, _QUERIES, _KEYS, _DEPTH, _WIDTH = 2, 4, 2, 197, 263, 37, 21
_LINKED_ROWS, _LINKED_COLUMNS = 101, 147


@dataclasses.dataclass(frozen=True)
class Attention(Composite):
    """Its problem is that of one head's scores."""

    form: Form
    is_backward: bool = False

    def __str__(self) -> str:
        return "attention" + " backward" * self.is_backward

    def wrong_result(self, sample: Problem) -> str | None:
        call = self.made_up(sample, _BATCH, _HEADS, _KEY_HEADS, _QUERIES, _KEYS, _DEPTH, _WIDTH)
        results = [each.empty(sample.device).fill_(math.inf) for each in call.results()]
        tensors = [*call.tensors, *results]
        target_of(sample).attention(call.map(Layout.of), list(map(Layout.of, results))).run(tensors)
        for result, expected in zip(results, attention.in_aten(call), strict=True):
            room = (4 * torch.finfo(sample.bound.dtype).eps + 1e-4) * float(expected.nan_to_num().abs().max())
            if wrong := int((~result.float().isclose(expected, 0, room, equal_nan=True)).sum()):
                return f"{wrong} of {result.numel()} values are wrong"
        return None

    def made_up(self, problem: Problem, *sizes: int, is_masked: bool = True) -> Call:
        """The products are exact in fp32, so a step that jumps does so just where it does in ATen."""
        batch, heads, key_heads, queries, keys, depth, width = sizes
        generator = torch.Generator().manual_seed(0)

        def drawn(*shape: int) -> Tensor:
            return torch.randint(-2, 3, shape, generator=generator, device="cpu").float() / 4

        q, k = drawn(batch, heads, queries, depth), drawn(batch, key_heads, keys, depth)
        v, grad = drawn(batch, key_heads, keys, width), drawn(batch, heads, queries, width)
        sides = [drawn(batch, heads, queries, keys) + 1 for _ in problem.sides]
        if mask := attention.mask_of(problem.bound):
            hidden = _hidden(sides[mask[0]] == 1) if is_masked else sides[mask[0]] < 0
            is_bool = problem.sides[mask[0]].dtype == torch.bool
            sides[mask[0]] = (
                (hidden == mask[1]) * 2 if is_bool else sides[mask[0]].masked_fill(hidden, -math.inf)
            )
        q, k, v, grad = (x.to(problem.bound.dtype) for x in (q, k, v, grad))
        call = Call(
            self.form, q, k, list(map(_like, sides, problem.sides)), v, torch.tensor(2**40 + 7, device="cpu")
        )
        if not self.is_backward:
            return call
        output, total = attention.in_aten(call)
        return call._replace(saved=(output.to(q.dtype), total, grad))


def _hidden(scattered: Tensor) -> Tensor:
    """With hidden and with visible blocks at both ends of some rows, and rows that see nothing."""
    scattered[0, :, :, 70:], scattered[1, :, :, :40], scattered[1, :, 50:100] = True, True, True
    scattered[0, :, 120:, :40], scattered[1, :, 120:, 200:] = False, False
    return scattered


def _like(x: Tensor, side: Matrix) -> Tensor:
    """The kernel is compiled for how the columns of a side input lie."""
    x = x > 1 if side.dtype == torch.bool else x.to(side.dtype)
    if side.column_stride == 0:
        return x[..., :1].expand(x.shape)
    return x if side.column_stride == 1 else x.mT.contiguous().mT


@dataclasses.dataclass(frozen=True)
class Linked(Composite):
    """Its problem is that of the first call. Each call's own kernel is checked, and gives the same bits."""

    link: Link
    algo: Algo
    others: tuple[Problem, ...]

    @staticmethod
    def of(link: Link, algo: Algo, others: Sequence[Problem]) -> "Linked":
        """Equal for all sizes."""
        return Linked(link, algo, tuple(samples.resized(x, Size(2, 2, 2)) for x in others))

    def __str__(self) -> str:
        return self.link.name.lower()

    def wrong_result(self, sample: Problem) -> str | None:
        target, is_chain, algo = target_of(sample), self.link is Link.CHAIN, self.algo.parts[0]
        problems = [samples.resized(sample, Size(_LINKED_ROWS, _LINKED_COLUMNS, sample.k))]
        for at, other in enumerate(self.others):
            size = Size(_LINKED_ROWS, 40 + 60 * at, _LINKED_COLUMNS if is_chain else sample.k)
            x = (
                Matrix.dense(sample.operands[0].dtype, size.rows, size.k)
                if is_chain
                else problems[0].operands[0]
            )
            other = samples.resized(other, size)
            problems.append(dataclasses.replace(other, operands=(x, *other.operands[1:])))
        tensors, expected = list[Tensor](), list[Tensor]()
        for problem in problems:
            a, *rest = samples.inputs(problem)
            apart, together = (
                (a, a) if not tensors else (expected[0], tensors[-1]) if is_chain else (tensors[0],) * 2
            )
            expected += target.product_plan(problem, algo)(apart, *rest)
            tensors += together, *rest, torch.full_like(expected[-1], 3)
        target.linked(problems, algo, Link.FORCED_CHAIN if is_chain else self.link).run(tensors)
        ends = [sum(len(x.inputs) + 1 for x in problems[: at + 1]) - 1 for at in range(len(problems))]
        for at, wanted in list(zip(ends, expected, strict=True))[is_chain:]:
            if not tensors[at].isclose(wanted, 0, 0, equal_nan=True).all():
                return "the products give other results together than apart"
        return None
