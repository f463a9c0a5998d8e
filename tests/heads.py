"""Losses as people write them, for the tests of classifier heads."""

import contextlib

import torch
import torch.nn.functional as F

from tests.helpers import randn

CLASSES = 37
NO_LOSS_LEFT = {"aten.cross_entropy_loss": 0, "aten.nll_loss_nd": 0, "log_softmax": 0, "aten.logsumexp": 0}


def head_inputs(device, dtype=torch.float32, classes=CLASSES, rows=(3, 5)):
    x, w, b = randn((*rows, 16), (classes, 16), (classes,), device=device, dtype=dtype, grad=False)
    floats = (each.requires_grad_() for each in (x, w / 2, b))
    return *floats, torch.randint(classes, rows, device=device)


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        yield saved


def assert_same_step(compiled, model, args, **tolerance):
    floats = [x for x in args if x.requires_grad]
    got, wanted = compiled(*args), model(*args)
    torch.testing.assert_close(got, wanted, **tolerance)
    upstream = torch.randn_like(wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, floats, upstream) for y in (got, wanted)), **tolerance
    )


def plain_loss(x, w, b, y):
    return F.cross_entropy(F.linear(x, w, b).flatten(0, -2), y.flatten())


def upcast(x, w, b, y):
    """As transformers has it: the labels shift, and the logits do not."""
    logits = F.linear(x, w, b).float()
    labels = F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))


def shifted_logits(x, w, b, y):
    logits = F.linear(x, w, b)[..., :-1, :].contiguous()
    batch, length, classes = logits.shape
    return F.cross_entropy(logits.view(batch * length, classes).float(), y[..., 1:].reshape(batch * length))


def soft_capped(x, w, b, y):
    logits = torch.tanh(F.linear(x, w, b) / 3) * 3
    return F.cross_entropy(logits.float().flatten(0, 1), y.flatten())


def capped_after_the_shift(x, w, b, y):
    logits = torch.tanh(F.linear(x, w, b)[:, :-1] / 3) * 3
    return F.cross_entropy(logits.float().flatten(0, 1), y[:, 1:].flatten())


def in_place(x, w, b, y):
    logits = F.linear(x, w, b)
    logits /= 0.7
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def with_z_loss(x, w, b, y):
    logits = F.linear(x, w, b).float()
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()) + logits.logsumexp(-1).square().mean()


def logits_returned(x, w, b, y):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), y[:, 1:].flatten()), logits


def smoothed_by_hand(x, w, b, y):
    log_p = F.linear(x, w, b).log_softmax(-1)
    return -0.9 * log_p.gather(-1, y.unsqueeze(-1)).squeeze(-1) - 0.1 * log_p.mean(-1)


LOSSES = {
    "plain": plain_loss,
    "upcast": upcast,
    "shifted logits": shifted_logits,
    "soft-capped": soft_capped,
    "capped after the shift": capped_after_the_shift,
    "in place": in_place,
    "with z-loss": with_z_loss,
    "logits returned": logits_returned,
    "smoothed by hand": smoothed_by_hand,
    "nll_loss": lambda x, w, b, y: F.nll_loss(F.linear(x, w, b).log_softmax(-1).flatten(0, 1), y.flatten()),
    "classes in the middle": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).mT, y, reduction="none"),
    "last token": lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b)[:, -1], y[:, 0]),
    "sequence first": lambda x, w, b, y: F.cross_entropy(
        F.linear(x, w, b).permute(1, 0, 2).reshape(-1, CLASSES), y.t().flatten()
    ),
    "gathered": lambda x, w, b, y: (F.linear(x, w, b)[:, :-1] / 0.7).log_softmax(2).gather(2, y[:, 1:, None]),
}
