"""Losses as people write them, for the tests of classifier heads."""

import contextlib
import math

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


def selective_log_softmax(logits, labels):
    """A loop over the sequences, as TRL has it."""
    index = labels.unsqueeze(-1)
    if logits.dtype == torch.float32:
        totals = torch.stack([each.logsumexp(-1) for each in logits])
        return (logits.gather(-1, index) - totals.unsqueeze(-1)).squeeze(-1)
    pairs = zip(logits, index, strict=True)
    return torch.stack([each.log_softmax(-1).gather(-1, own) for each, own in pairs]).squeeze(-1)


def entropy_in_chunks(logits):
    chunks = (each.log_softmax(-1) for each in logits.reshape(-1, logits.shape[-1]).split(5))
    return torch.cat([-(each.exp() * each).sum(-1) for each in chunks]).reshape(logits.shape[:-1])


def logged(function, *tensors):
    if torch.compiler.is_exporting():  # which puts a no_grad region into a graph of its own
        return function(*(x.detach() for x in tensors))
    with torch.no_grad():
        return function(*tensors)


def policy(z, y):
    logits = z[:, :-1] / 0.7
    (entropy,) = logged(lambda z: [entropy_in_chunks(z)], logits)
    ratio = (selective_log_softmax(logits, y[:, 1:]) + 3).exp()
    return -torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean(), entropy


def with_metrics(z, y):
    log_p = z.float().log_softmax(-1)
    loss = -log_p.gather(-1, y[..., None]).mean()
    return loss, *logged(
        lambda z, log_p: (-(log_p.exp() * log_p).sum(-1), z.mean(-1), z.argmax(-1) == y), z, log_p
    )


def all_four(z, y):
    z, y = 3 * torch.tanh(z.flatten(0, 1).float() / 3), y.flatten()
    log_p = z.log_softmax(-1)
    return (
        log_p.gather(1, y[:, None])[:, 0],
        -(log_p.exp() * log_p).sum(-1),
        z.detach().mean(-1),
        z.argmax(-1),
    )


def masked_mean(z, y):
    losses, mask = F.cross_entropy(z.mT, y, reduction="none"), y > 9
    return (losses * mask.type_as(losses)).sum() / mask.sum()


def entropy_bonus(z, y):
    p = z.softmax(-1)
    return F.cross_entropy(z.flatten(0, 1), y.flatten()) - 0.1 * (z.logsumexp(-1) - (p * z).sum(-1)).mean()


def label_smoother(z, y):
    """As transformers has it."""
    nll, labels = -F.log_softmax(z[..., :-1, :].contiguous(), -1), y[..., 1:, None]
    picked, summed = nll.gather(-1, labels), nll.sum(-1, keepdim=True, dtype=torch.float32)
    picked.masked_fill_(labels < 9, 0), summed.masked_fill_(labels < 9, 0)
    return 0.9 * picked.sum() + 0.1 * summed.sum() / CLASSES


def soft_targets(z, y, **options):
    targets = (F.one_hot(y, z.shape[-1]) * 0.5 + 0.5 / z.shape[-1]).to(z.dtype)
    return F.cross_entropy(z.flatten(0, 1), targets.flatten(0, 1), **options)


def sliced_vocabulary(z, y):
    z = z[..., 2:30].float()
    entropy = -(z.softmax(-1) * z.log_softmax(-1)).sum()
    return F.cross_entropy(z.flatten(0, 1), y.flatten() % 28, label_smoothing=0.1) + entropy, z.argmax(-1)


def indexed(z, y):
    """With a class that counts from the end, in a vocabulary that is sliced."""
    log_p = z[:, :-1, 3:33].log_softmax(-1)
    return log_p[torch.arange(len(y))[:, None], torch.arange(y.shape[1] - 1).to(y.device), y[:, 1:] % 30 - 9]


def categorical(z, y):
    actions = torch.distributions.Categorical(logits=z / 2, validate_args=False)
    return (actions.log_prob(y) + 0.1 * actions.entropy()).mean()


def taken_along(z, y):
    p = z.softmax(-1)
    return p.take_along_dim(y[..., None] - 5, -1).log()[..., 0] + torch.special.entr(p).sum(-1)


def on_logits(function):
    return lambda x, w, b, y: function(F.linear(x, w, b), y)


# Each with the last word of its label, and whether its loss is a weighted sum over the rows.
HEADS = {
    "policy": (policy, "cross_entropy", False),
    "with metrics": (with_metrics, "cross_entropy", True),
    "all four": (all_four, "cross_entropy", False),
    "masked mean": (masked_mean, "cross_entropy", True),
    "entropy": (lambda z, y: entropy_in_chunks(z).mean(), "softmax_sum", True),
    "entropy bonus": (entropy_bonus, "cross_entropy", True),
    "label smoother": (label_smoother, "cross_entropy", True),
    "probabilities": (soft_targets, "softmax_sum", True),
    "smoothed probabilities": (lambda z, y: soft_targets(z, y, label_smoothing=0.2), "softmax_sum", True),
    "sliced vocabulary": (sliced_vocabulary, "cross_entropy", True),
    "normalised, then shifted": (
        lambda z, y: z.log_softmax(-1)[:, :-1].gather(2, y[:, 1:, None]).sum(),
        "cross_entropy",
        True,
    ),
    "indexed": (indexed, "cross_entropy", False),
    "Categorical": (categorical, "cross_entropy", True),
    "take_along_dim and entr": (taken_along, "cross_entropy", False),
    "last token, sliced": (lambda z, y: F.cross_entropy(z[:, -1, :30], y[:, 0] % 30), "cross_entropy", True),
    "confidence": (lambda z, y: z.softmax(-1).max(-1), "softmax_sum", False),
}


def forward_kl(student, teacher):
    log_q, p = (student / 2).log_softmax(-1), (teacher / 2).softmax(-1)
    return F.kl_div(log_q.flatten(0, 1), p.flatten(0, 1), reduction="batchmean")


def reverse_kl(student, teacher):
    log_q, log_p = (z[:, :-1].float().log_softmax(-1) for z in (student, teacher))
    return (log_q.exp() * (log_q - log_p)).sum(-1)


def jensen_shannon(student, teacher):
    """As TRL has it."""
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.stack([log_q + math.log(0.7), log_p + math.log(0.3)]).logsumexp(0)
    of_p, of_q = (F.kl_div(mixture, each, reduction="none", log_target=True) for each in (log_p, log_q))
    return (0.3 * of_p + 0.7 * of_q).sum() / student.shape[1]


DIVERGENCES = {
    "forward KL": forward_kl,
    "reverse KL": reverse_kl,
    "Jensen-Shannon": jensen_shannon,
    "the teacher's probabilities": lambda student, teacher: F.cross_entropy(
        student.mT, teacher.softmax(-1).mT
    ),
}
