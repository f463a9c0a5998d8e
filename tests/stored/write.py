"""Writes a fused program and what eager computes for it. Run it once for each new version of the format:

    python -m tests.stored.write v5

Use the oldest supported torch, and never write a released version's files again.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import fusepass


def snake(x):
    return x + torch.sin(x) ** 2


class Everything(torch.nn.Module):
    """Both ops, each kind of side input and output, joined halves, a cast and a user's activation."""

    def __init__(self):
        super().__init__()
        self.first, self.packed = torch.nn.Linear(8, 8), torch.nn.Linear(8, 16)
        self.experts, self.scale = (
            torch.nn.Parameter(torch.randn(2, 8, 8) / 4),
            torch.nn.Parameter(torch.tensor(0.5)),
        )

    def forward(self, x):
        column, groups = x.mean(-1, keepdim=True), x.mean(1, keepdim=True)
        h = F.gelu(self.first(x)) * self.scale + x
        both = self.packed(h)
        gate, up = both.chunk(2, -1)
        out = snake((F.silu(gate) * up) @ self.experts + groups) * column
        return both, out, out.sum((0, 1)), torch.relu(self.first(out)).half()


class Heads(torch.nn.Module):
    """What v2 adds: both softmaxes, labels, and each row reduction."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 11)

    def forward(self, x):
        labels, weight = x[:, 1:].argmax(-1).flatten(), torch.linspace(1, 2, 11)
        logits = self.first(x).tanh()[:, :-1].flatten(0, 1)
        loss = F.cross_entropy(logits, labels, weight, ignore_index=3, label_smoothing=0.1)
        return self.first(x).softmax(-1), loss, self.first(x).log_softmax(-1)


class Clamps(torch.nn.Module):
    """What v3 adds."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 11)

    def forward(self, x):
        return self.first(x).clamp(min=-0.25), self.first(x).clamp(-0.5, 0.25), self.first(x).clamp(max=0.5)


class Today(torch.nn.Module):
    """What v4 adds: an adapter, a head in stages with many results, and experts in groups."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 11)
        self.down, self.up = (torch.nn.Parameter(torch.randn(shape) / 2) for shape in [(8, 2), (2, 11)])
        self.register_buffer("experts", torch.randint(-1, 2, (2, 8, 16)).bfloat16())
        self.register_buffer("routed", torch.tensor([1, 0, 3, 3, 2, 1, 0, 2]))
        self.register_buffer("ends", torch.tensor([3, 8], dtype=torch.int32))

    def forward(self, x):
        log_p = self.first(x).log_softmax(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        loss = log_p.gather(-1, x.argmax(-1, keepdim=True)).mean() + entropy.mean()
        rows = x.flatten(0, 1).sign().bfloat16()  # whole numbers, which bf16 holds exactly
        both = F.grouped_mm(rows[self.routed], self.experts, offs=self.ends)
        picked = rows[self.routed.flip(0)]
        by_depth = F.grouped_mm(picked.T, picked, offs=self.ends // 8 * 8).relu()
        adapted = F.gelu(self.first(x) + 2 * (x @ self.down) @ self.up)
        gated = both[:, ::2].relu() * both[:, 1::2]
        return adapted, loss, log_p.argmax(-1), log_p.detach().mean(-1), gated.float(), by_depth.float()


class Quantised(torch.nn.Module):
    """What v5 adds: int8 by int8, and int8 weights with scales for channels or groups. Each also gated."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 16, bias=False)
        for name in "gate", "up":
            self.register_buffer(name, torch.randint(-128, 128, (16, 16), dtype=torch.int8))
        self.register_buffer("zeros", torch.randint(-8, 8, (16, 4, 1), dtype=torch.int8))
        self.register_buffer("groups", torch.rand(16, 4, 1) / 256)
        self.register_buffer("channels", torch.rand(16) / 256)

    def in_groups(self, x, weight):
        return F.linear(x, ((weight.view(16, 4, 4).float() - self.zeros) * self.groups).view(16, 16))

    def forward(self, x):
        rows = torch.cat([x, -x], -1).flatten(0, 1)  # no product comes first, so all machines round alike
        scale = rows.abs().amax(-1, keepdim=True) / 127
        integers = (rows / scale).round().to(torch.int8)

        def dynamic(weight):
            return torch._int_mm(integers, weight.t()) * scale * self.channels

        h = F.gelu(F.linear(self.first(x).tanh(), self.up.float()) * self.channels)
        h = F.silu(self.in_groups(h, self.gate)) * self.in_groups(h, self.up)
        gated = F.silu(dynamic(self.gate)) * dynamic(self.up)
        return dynamic(self.gate.t()).relu(), self.in_groups(h, self.gate).tanh(), gated


if __name__ == "__main__":
    torch.manual_seed(0)
    model = {"v1": Everything, "v2": Heads, "v3": Clamps, "v4": Today, "v5": Quantised}[sys.argv[1]]()
    x, stem = torch.randn(2, 3, 8), Path(__file__).with_name(sys.argv[1])
    program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    fused = fusepass.fuse(program, [fusepass.activation(snake), *fusepass.DEFAULT_PATTERNS])
    for node in fused.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of whoever runs this
    torch.export.save(fused, stem.with_suffix(".pt2"))
    outputs = model(x)
    (grad,) = torch.autograd.grad(outputs[1].sum(), model.first.weight)
    np.savez(stem.with_suffix(".npz"), *(y.detach().numpy() for y in (*outputs, grad)))
