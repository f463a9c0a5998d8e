"""What a device has to provide. `fusepass.targets` has the implementations, and registers them here."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from fusepass.epilogue.expr import walk
from fusepass.epilogue.primitives import expand
from fusepass.epilogue.program import Epilogue
from fusepass.runtime import attention
from fusepass.runtime.code import Code, HostCall
from fusepass.runtime.links import Link
from fusepass.runtime.problem import Empty, Layout, Plan, Problem, Size

POINTWISE = "pointwise"  # the name of the kernel that runs an epilogue on products that are in memory
# A compiler inlines each of these several times over, and its time grows faster than their number.
_FUNCTIONS = {"cos", "erf", "exp", "expm1", "log", "log1p", "sigmoid", "sin", "tanh"}
MOST_FUNCTIONS = 48


class Algo(Protocol):
    """One of a target's ways to run a product.

    `str` gives its name, under which choices are stored. FUSEPASS_DISABLE goes by that name's first word.
    """

    def __hash__(self) -> int: ...

    @property
    def is_library(self) -> bool:
        """Whether PyTorch's own product runs, and the epilogue after it."""

    @property
    def parts(self) -> Sequence["Algo"]:
        """One algorithm for each kernel among which it chooses at each call. Most have only themselves."""


class Composite(abc.ABC):
    """An algorithm for more than one product. It brings its own self-check, and its `repr` says all of it."""

    is_library = False

    @property
    def parts(self) -> Sequence[Algo]:
        return (self,)

    @abc.abstractmethod
    def wrong_result(self, sample: Problem) -> str | None: ...


class Heuristic(NamedTuple):
    """What a target expects of its first kernel. Unless it is sure, this serves only where timing cannot."""

    reason: str | None = None  # why the kernel should not beat Inductor
    is_sure: bool = False
    plausible: int = 2  # how many of the kernels are worth timing


class Target(abc.ABC):
    """Neither `kernels` nor `heuristic` may look at how many values an epilogue stores.

    A checkpoint's recompute may store one more than its forward did, and must give the same bits.
    """

    kind: str  # one word for programs to read
    name: str  # completes "Fused nodes ran ..."
    library: Algo
    has_kernels = True
    takes_bare_products = False  # whether a kernel may beat PyTorch's product with nothing to fuse
    links_products = False  # whether several can run as one call

    narrows_weights = False  # whether its kernels round an fp32 weight to 16 bits as they read it
    quantises_rows = False  # whether they run a prologue, which makes int8 of `a` as they read it
    tanh_error = 0.0  # relative, of the instruction that the fast GELUs use

    timed_work = 2**41  # multiplications; a larger product is cut down for timing
    checks_indices = False  # whether its kernels check labels, row numbers and offsets themselves
    typical_size = 8192  # what a dynamic M, N or K counts as when an algorithm is chosen
    few_logits = 2**24  # fewer stay in the cache, so a head is not worth the calls that finish it
    shortest_chunk = 4096  # the fewest rows of a loss that are worth a pass over the weight's gradient
    deepest_repeated = math.inf  # up to this depth, a loss's backward may as well repeat the product

    def runs(self, problem: Problem) -> bool:
        loads_a = self.quantises_rows or not problem.bound.epilogue.prologue
        return (
            why_no_kernel(problem) is None and loads_a and (self.narrows_weights or not problem.is_narrowed)
        )

    def draws_masks(self, dtype: torch.dtype) -> bool:
        """Whether its best kernel for products of this dtype can draw a dropout's mask."""
        return self.has_kernels

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Names the device, and all else outside fusepass and torch that a verdict on a kernel depends on."""

    @abc.abstractmethod
    def kernels(self, problem: Problem) -> Sequence[Algo]:
        """All that can run the problem, with the best guess first."""

    @abc.abstractmethod
    def heuristic(self, problem: Problem) -> Heuristic: ...

    @abc.abstractmethod
    def product_plan(self, problem: Problem, algo: Algo, empty: Empty | None = None) -> Plan:
        """For a kernel, and an epilogue with no softmax. `empty` allocates all that the kernel writes."""

    @abc.abstractmethod
    def pointwise_plan(self, problem: Problem, empty: Empty | None = None) -> Plan:
        """For an epilogue on products that are in memory.

        After the sides, the plan may be given a contiguous tensor that it may write its first result to.
        """

    def can_emit(self, problem: Problem, algo: Algo | None, as_cpp: bool) -> bool:
        """Whether Inductor's own code can call the kernel. With no algorithm it is the pointwise one."""
        return False

    def code(self, problem: Problem, example: Problem, algo: Algo | None) -> Code:
        """For a problem whose sizes may be symbolic. `example` has numbers in their place."""
        raise NotImplementedError

    def linked(self, problems: Sequence[Problem], algo: Algo, link: Link) -> HostCall:
        """Its tensors are each product's inputs and its one result, one product after another."""
        raise NotImplementedError

    def attention_heuristic(self, problem: Problem) -> Heuristic:
        """With a reason that it is sure of, the target has no kernel for these scores."""
        return Heuristic("on this device PyTorch's own attention stays", is_sure=True)

    def attention(self, call: attention.Call, results: Sequence[Layout]) -> HostCall:
        raise NotImplementedError

    def sample_size(self, problem: Problem, algo: Algo | None) -> Size:
        """That of the self-check, which should run the very code that the problem compiles to.

        A compiler may specialise on which powers of two divide a size.
        """
        batch = problem.batch if problem.bound.epilogue.has_ends else min(problem.batch, 2)
        return Size(batch * alike(problem.m), alike(problem.n), alike(problem.k), batch)

    def compile_together(self, jobs: Sequence[tuple[Problem, Algo]], threads: int) -> None:  # noqa: B027
        """Compiles side by side what `product_plan` will need. It leaves errors for that to raise."""

    def finish_compiling(self) -> None:  # noqa: B027
        """Waits for what `compile_together` has left running, which would disturb a timing."""

    def multiply_into(self, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, add: bool) -> None:
        """Writes a @ b to a contiguous matrix, or adds it. If that is fp32, nothing is rounded to 16 bits."""
        out.addmm_(a.to(out.dtype), b.to(a.dtype).to(out.dtype), beta=int(add))


def alike(size: int, tile: int = 256) -> int:
    """A size of one to two tiles that the same powers of two divide, up to `tile`."""
    return size if size == 1 else tile + math.gcd(size, tile)


def why_no_kernel(problem: Problem) -> str | None:
    """On any target."""
    if any(x.dtype == torch.float64 for x in problem.inputs):
        return "the kernels do not compute in float64"
    if any(0 in (x.batch, x.rows, x.columns) for x in problem.inputs):
        return "the product is empty"
    if _functions(problem.bound.epilogue) > MOST_FUNCTIONS:
        return f"it takes over {MOST_FUNCTIONS} functions such as exp, and would compile for minutes"
    return None


@functools.lru_cache(maxsize=1024)
def _functions(epilogue: Epilogue) -> int:
    return sum(step.op in _FUNCTIONS for step in walk(expand(epilogue.values)))


Finder = Callable[[torch.device], Target | None]

_finders: list[Finder] = []
_listers: list[Callable[[], Iterable[str]]] = []


def register(find: Finder, kernels: Callable[[], Iterable[str]] = tuple) -> None:
    """Earlier ones are asked first. The last must serve every device and every problem.

    `kernels` gives the first words of the names of its algorithms.
    """
    _finders.append(find)
    _listers.append(kernels)


def kernel_names() -> Iterator[str]:
    """The GPU's come last, because finding them imports Triton."""
    yield POINTWISE
    for lister in reversed(_listers):
        yield from lister()


def _targets(device: torch.device) -> Iterator[Target]:
    return filter(None, (find(device) for find in _finders))


def target_for(device: torch.device) -> Target:
    return next(_targets(device))


def target_of(problem: Problem) -> Target:
    return next(target for target in _targets(problem.device) if target.runs(problem))
