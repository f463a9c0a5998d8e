"""Each recipe of docs/training.md, as it is written, against the same trainer without fusepass.

`pytest -s` prints the peaks that the page gives.
"""

import contextlib
import itertools
import re
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import fusepass
from bench.cpu import peak_bytes, peak_of
from tests.helpers import ROOT
from tests.trainers.models import llama

pytestmark = pytest.mark.slow

CLASSES, BATCH, LENGTH, STEPS = 32768, 4, 128, 3
LOGITS_BYTES = 4 * BATCH * LENGTH * CLASSES
SECTIONS = re.split(r"^#+ (.*)\n", (ROOT / "docs" / "training.md").read_text(), flags=re.MULTILINE)[1:]
RECIPES = {
    heading: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for heading, text in zip(SECTIONS[::2], SECTIONS[1::2], strict=True)
    if "```python" in text
}
TRAINER, OUTSIDE, MOVED_INSIDE, LIGHTNING, TRL = RECIPES.values()
SETTINGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": BATCH,
    "optim": "sgd",
    "learning_rate": 0.1,
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Run(NamedTuple):
    logs: list
    weights: dict
    peak: int


@contextlib.contextmanager
def last_step_profiled():
    profile, steps = torch.autograd.profiler.profile(profile_memory=True), itertools.count(1)
    with contextlib.ExitStack() as stack:

        def after_step(*_):
            if next(steps) == STEPS - 1:
                stack.enter_context(profile)

        with register_optimizer_step_post_hook(after_step):
            yield profile


def follow(recipe, **names):
    """Runs it with what the page has imported before, and gives its variables."""
    names |= {"fusepass": fusepass, "Trainer": transformers.Trainer, "torch": torch, "F": torch.nn.functional}
    exec(compile(recipe, "training.md", "exec"), names)
    return names


def without_fusepass():
    return mock.patch.object(fusepass, "prepare", lambda model: model)


def run(train):
    model = llama(CLASSES).train()
    with last_step_profiled() as profile:
        logs = train(model)
    return Run(logs, model.state_dict(), peak_of(profile))


def history(trainer):
    timed = re.compile("time|per_second")
    return [{k: v for k, v in log.items() if not timed.search(k)} for log in trainer.state.log_history]


def assert_same_in_less_memory(got, expected):
    print(f"peak: {expected.peak / 2**20:.0f} MiB without fusepass, {got.peak / 2**20:.0f} MiB with it")
    assert len(got.logs) >= STEPS
    assert got.logs == [pytest.approx(log, rel=1e-4, abs=1e-5) for log in expected.logs]
    assert_close(got.weights, expected.weights)
    assert not torch.equal(got.weights["lm_head.weight"], llama(CLASSES).lm_head.weight)
    assert got.peak <= 0.2 * expected.peak
    assert got.peak < LOGITS_BYTES


def tokens(*shape):
    return torch.randint(2, CLASSES, shape, generator=torch.Generator().manual_seed(0))


def examples():
    """Their numbers of labels differ, so accumulated batches must be weighed. The model takes no `source`."""
    rows = tokens(2 * BATCH * STEPS, LENGTH)
    return [
        {"input_ids": row, "attention_mask": row.gt(0).long(), "labels": labels, "source": i}
        for i, row in enumerate(rows)
        for labels in [row.masked_fill(torch.arange(LENGTH) < 5 * i, -100)]
    ]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [(TRAINER, {"gradient_accumulation_steps": 2}), (OUTSIDE, {"label_smoothing_factor": 0.1})],
    ids=["loss inside", "loss outside"],
)
def test_trainer(recipe, settings):
    trainers = []

    def train(model):
        args = transformers.TrainingArguments(**SETTINGS, **settings)
        trainers.append(follow(recipe, model=model, args=args, dataset=examples())["trainer"])
        return history(trainers[-1])

    with without_fusepass():
        expected = run(train)
    assert_same_in_less_memory(run(train), expected)
    with torch.compiler.set_stance("force_eager"):
        plain, prepared = (trainer.predict(examples()[:1]) for trainer in trainers)
    assert_close(prepared.predictions, plain.predictions, rtol=1e-4, atol=1e-4)


def test_a_loss_of_ones_own_with_lora_and_checkpointing():
    import peft

    def train(model):
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        model.get_output_embeddings().requires_grad_()
        args = transformers.TrainingArguments(**SETTINGS, gradient_checkpointing=True)
        return history(follow(MOVED_INSIDE, model=model, args=args, dataset=examples())["trainer"])

    with without_fusepass():
        expected = run(train)
    assert_same_in_less_memory(run(train), expected)


def test_lightning():
    import lightning

    def train(model):
        logs = []

        class Logs(lightning.Callback):
            def on_train_batch_end(self, trainer, *_):
                logs.append({name: value.item() for name, value in trainer.callback_metrics.items()})

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=Logs(), **quiet)
        loader = torch.utils.data.DataLoader(tokens(BATCH * STEPS, LENGTH), BATCH)
        follow(LIGHTNING, model=model, trainer=trainer, loader=loader)
        return logs

    with without_fusepass():
        expected = run(train)
    assert_same_in_less_memory(run(train), expected)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<pad>", "<eos>", *(f"w{i}" for i in range(2, CLASSES))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def texts(**lengths):
    """A dataset with this many words in each column."""
    from datasets import Dataset

    rows = tokens(BATCH * STEPS, sum(lengths.values())).split([*lengths.values()], 1)
    columns = (["".join(f" w{i}" for i in row) for row in column.tolist()] for column in rows)
    return Dataset.from_dict(dict(zip(lengths, columns, strict=True)))


def sft(trl, model, **common):
    dataset = texts(prompt=16, completion=LENGTH - 17)
    return trl.SFTTrainer(model, args=trl.SFTConfig(**SETTINGS), train_dataset=dataset, **common)


def dpo(trl, model, **common):
    args = trl.DPOConfig(**SETTINGS | {"per_device_train_batch_size": BATCH // 2})
    # A reward is the difference of two fp32 sums over a completion, so short ones leave it more digits.
    dataset = texts(prompt=LENGTH - 9, chosen=8, rejected=5)
    return trl.DPOTrainer(model, llama(CLASSES), args=args, train_dataset=dataset, **common)


def grpo(trl, model, **common):
    def reward(completion_ids, **_):
        return [sum(ids) / len(ids) / CLASSES for ids in completion_ids]

    args = trl.GRPOConfig(**SETTINGS, num_generations=BATCH, max_completion_length=8, temperature=0.7)
    return trl.GRPOTrainer(model, reward, args=args, train_dataset=texts(prompt=LENGTH - 8), **common)


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_trl(make, monkeypatch):
    import trl
    from trl.kernels import ChunkedLogProbFunction

    def train(model, recipe=""):
        follow(recipe, model=model)
        trainer = make(trl, model, processing_class=tokenizer())
        trainer.train()
        return history(trainer)

    expected = run(train)
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", None)  # so that the recipe's is undone
    assert_same_in_less_memory(run(lambda model: train(model, TRL)), expected)


def test_trl_scores_no_padding_of_the_vocabulary(monkeypatch):
    from trl.kernels import ChunkedLogProbFunction

    def step(head):
        torch.manual_seed(0)
        hidden, weight = torch.randn(BATCH * LENGTH, 32), torch.randn(CLASSES + 64, 32) / 8
        weight[CLASSES:] *= 8  # so that the padding would win if it counted
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        wanted = ("log_probs", "entropy", "mean_logits", "is_top1")
        outputs = head(*leaves, None, tokens(len(hidden)), 0.7, 4096, None, 1.0, wanted, None, None, CLASSES)
        return outputs, torch.autograd.grad(outputs[0].mean(), leaves)

    expected = step(ChunkedLogProbFunction.apply)
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", None)  # so that the recipe's is undone
    head = follow(TRL)["head"]
    assert_close(step(head), expected)
    assert peak_bytes(lambda: step(head)) < LOGITS_BYTES
