"""What people do with a transformers model keeps working once it is prepared."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import fusepass
from fusepass.testing import Recorder
from tests.trainers.models import CLASSES, assert_no_logits, batch, gradients, llama

pytestmark = pytest.mark.slow


def assert_trains_alike(model, plain, recorder, **keywords):
    inputs = batch() | keywords
    got, expected = model(**inputs), plain(**inputs)
    assert (got[1], len(got)) == (None, len(expected))
    assert_close(got[0], expected[0])
    (got[0] + expected[0]).backward()
    assert_close(gradients(model), gradients(plain))
    assert_no_logits(recorder)
    return got


def gpt2():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=CLASSES, n_embd=32, n_layer=1, n_head=2, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize(
    ("make", "keywords"), [(llama, {"num_items_in_batch": torch.tensor(40)}), (gpt2, {"return_dict": False})]
)
def test_the_loss_fuses(make, keywords):
    recorder, plain = Recorder(), make()
    got = assert_trains_alike(fusepass.prepare(make(), backend=recorder), plain, recorder, **keywords)
    assert type(got) is type(plain(**batch(), **keywords))
    assert len(recorder.forward) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_compiled(reentrant):
    recorder = Recorder()
    model = fusepass.prepare(llama(), backend=recorder)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(model, llama(), recorder, use_cache=False)
    gates = {row["graph"] for row in recorder.report if "silu" in (row["fused"] or "")}
    assert gates == {"forward", "backward"}


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_lora_with_checkpointing(first):
    """The hook that makes the embeddings need a gradient breaks the graph, inside PEFT's wrapper."""
    import peft

    def with_lora(model):
        model.activation_checkpointing_enable()
        model.enable_input_require_grads()
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    recorder, plain = Recorder(), with_lora(llama())
    model = with_lora(fusepass.prepare(llama(), backend=recorder) if first else llama())
    assert first or fusepass.prepare(model, backend=recorder) is model
    assert_trains_alike(model, plain, recorder, use_cache=False)
    model.save_pretrained("adapter")
    assert_close(peft.PeftModel.from_pretrained(llama(), "adapter").state_dict(), plain.state_dict())


def test_an_adapter_that_is_added_or_switched_off_later_is_seen():
    import peft

    model, inputs = fusepass.prepare(llama(), backend="eager"), batch()
    without = model(**inputs).loss
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    assert (model(**inputs).loss - without).abs() > 1e-3
    with model.disable_adapter():
        assert_close(model(**inputs).loss, without)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype):
    """As accelerate wraps `forward`, which it does for fp16 only on a GPU."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, recorder, inputs = Accelerator(mixed_precision="bf16", cpu=True), Recorder(), batch()
    models = exact, plain, model = llama(), llama(), fusepass.prepare(llama(), backend=recorder)
    with pytest.MonkeyPatch.context() as patch:
        autocast = torch.autocast("cpu", dtype)
        patch.setattr("accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: autocast)
        accelerator.prepare(plain, model)
    for each in models:
        (each(**inputs).loss * 1024).backward()
    for name, expected in gradients(exact).items():
        error, eager_error = ((gradients(each)[name] - expected).norm() for each in (model, plain))
        assert 0 < error <= 2 * eager_error
    assert_no_logits(recorder)
    assert copy.deepcopy(model).forward.__self__ is not model
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**inputs).logits is None
    AcceleratorState._reset_state(reset_partial_state=True)


def test_generating_compiles_nothing():
    recorder, tokens = Recorder(), batch()["input_ids"]
    model = fusepass.prepare(llama(), backend=recorder)
    for beams in 1, 2:
        settings = {"max_new_tokens": 12, "num_beams": beams}
        assert_close(model.generate(tokens, **settings), llama().generate(tokens, **settings))
    assert recorder.forward == []


def test_saving_and_loading():
    model, plain, inputs = fusepass.prepare(llama(), backend="eager"), llama(), batch()
    expected = plain(**inputs)
    model.save_pretrained("prepared")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("prepared")
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded(**inputs).logits, expected.logits)
    unpickled = pickle.loads(pickle.dumps(model))(**inputs)
    assert unpickled.logits is None
    assert_close(unpickled.loss, expected.loss)
