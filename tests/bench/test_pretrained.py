"""Real models, unedited. The pretrained weights are downloaded from Hugging Face."""

import copy

import pytest
import torch

import fusepass
from fusepass.testing import assert_node_counts, verify
from tests.heads import saved_tensors
from tests.helpers import ALWAYS

pytestmark = pytest.mark.slow


@pytest.fixture
def distilbert(device, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    # At this size the interpreter takes minutes, so a CPU runs its own kernels.
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    name = "distilbert/distilbert-base-uncased"
    texts = ["Two kernels become one.", "The backward pass fuses as well, and it agrees with eager."]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to(device)
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    return AutoModel.from_pretrained(name).to(device).eval(), inputs


def test_distilbert_through_fuse(distilbert):
    model, inputs = distilbert
    result = verify(torch.export.export(model, (), inputs), backward=True)
    assert_node_counts(result.forward, {"matmul+bias+gelu": 6, "gelu": 0})
    assert len(result.errors) == 1 + len(list(model.parameters()))


def test_distilbert_through_the_backend(distilbert):
    model, inputs = distilbert

    def step(run):
        out = run(**inputs).last_hidden_state
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
        return out, torch.autograd.grad(out, list(model.parameters()), upstream)

    compiled = torch.compile(model, backend="fusepass", options=ALWAYS)
    torch.testing.assert_close(step(compiled), step(model), atol=1e-3, rtol=1e-3)
    labels = [row["fused"] for row in fusepass.backend_report()]
    assert labels.count("matmul+bias+gelu") == labels.count("matmul+gelu_grad+bias_grad") == 6


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, labels=tokens, use_cache=False).loss


@pytest.fixture
def distilgpt2(device, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    name = "distilbert/distilgpt2"
    text = "The last product of a language model writes the largest tensor of the whole training step."
    tokens = AutoTokenizer.from_pretrained(name)([text], return_tensors="pt")["input_ids"].to(device)
    return Step(AutoModelForCausalLM.from_pretrained(name).to(device).eval()), tokens


class Widened(torch.overrides.TorchFunctionMode):
    """The loss of transformers casts its logits to fp32, which a float64 reference must not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.Tensor.double if func is torch.Tensor.float else func)(*args, **(kwargs or {}))


def loss_and_gradients(run, step, tokens):
    """And the shapes of the saved tensors that have a value for each class and are not the weight."""
    with saved_tensors() as saved:
        loss = run(tokens)
    classes, hidden = step.model.lm_head.weight.shape
    logits = [x.shape for x in saved if x.numel() and x.numel() % classes == 0 and hidden not in x.shape]
    return [loss, *torch.autograd.grad(loss, list(step.parameters()))], logits


@pytest.mark.parametrize(("route", "ahead"), [("backend", False), ("fuse", False), ("backend", True)])
def test_distilgpt2_trains_without_its_logits(route, ahead, distilgpt2):
    step, tokens = distilgpt2
    tokens = tokens[0, torch.randint(tokens.shape[1], (32, 64))] if ahead else tokens
    assert step.model.lm_head.weight is step.model.transformer.wte.weight
    if route == "backend":
        run = torch.compile(step, backend="fusepass", options=ALWAYS, fullgraph=True)
    else:
        program = torch.export.export(step, (tokens,))
        run = fusepass.fuse(program).module()
    got, saved_logits = loss_and_gradients(run, step, tokens)
    wanted, eagers_logits = loss_and_gradients(step, step, tokens)

    assert eagers_logits and not saved_logits
    report = fusepass.backend_report() if route == "backend" else fusepass.explain(program)
    label = "matmul+cross_entropy" + "+cross_entropy_grad" * ahead
    assert [row["module"] for row in report if row["fused"] == label] == ["model.lm_head"]
    exact = copy.deepcopy(step).double()
    with Widened():
        reference, _ = loss_and_gradients(exact, exact, tokens)
    torch.testing.assert_close(got[0], wanted[0])
    for one, eager, ref in zip(got[1:], wanted[1:], reference[1:], strict=True):
        assert (one - ref).norm() <= 2 * (eager - ref).norm() + torch.finfo(one.dtype).eps * ref.norm()


SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize(
    ("model", "config", "label"),
    [
        ("LlamaForCausalLM", SMALL, "matmul+cross_entropy"),
        ("Gemma2ForCausalLM", SMALL | {"num_key_value_heads": 2}, "matmul+div+tanh+mul+cross_entropy"),
        ("BertForMaskedLM", SMALL, "matmul+bias+cross_entropy"),
        ("T5ForConditionalGeneration", {"d_model": 32, "d_ff": 48, "num_layers": 1}, "matmul+cross_entropy"),
    ],
    ids=lambda each: each if isinstance(each, str) and each[0].isupper() else "",
)
def test_other_models_heads(model, config, label, autocast, device, monkeypatch):
    import transformers

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    build = getattr(transformers, model)
    step = Step(
        build(build.config_class(vocab_size=301, decoder_start_token_id=0, **config)).to(device).eval()
    )
    run = torch.autocast(device, torch.bfloat16, enabled=autocast)(lambda tokens: step(tokens))
    result = verify(run, (torch.randint(301, (2, 9), device=device),), backward=True)
    assert_node_counts(result.forward, {label: 1, "log_softmax": 0})
    assert_node_counts(result.backward, {"matmul+cross_entropy_grad": 1})
