"""`prepare` on a model in plain torch. tests/trainers has transformers' models and real trainers."""

import copy
import dataclasses
import functools
import gc
import inspect
import io
import sys
import types
import weakref
from typing import Any, NamedTuple
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass._compat import _dynamo, _inductor
from fusepass.testing import Recorder

CLASSES = 101
pytestmark = pytest.mark.usefixtures("in_aten")


class Named(NamedTuple):
    logits: Any
    loss: Any


@dataclasses.dataclass(frozen=True)
class Fields:
    logits: Any
    loss: Any


class Output:
    def __init__(self, logits, loss):
        self.logits, self.loss = logits, loss

    def __eq__(self, other):
        return vars(self) == vars(other)


class Model(nn.Module):
    def __init__(self, output=dict):
        super().__init__()
        self.embed, self.head, self.output = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES), output

    def forward(self, tokens, labels=None, *, cache=None, **others):
        hidden = self.embed(tokens)
        logits = self.head(hidden)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return self.output(logits=logits, loss=loss)


class Graphs(list):
    """A backend that notes the shapes that each graph returns."""

    def __call__(self, module, inputs):
        self.append([tuple(node.meta["example_value"].shape) for node in module.graph.output_node().args[0]])
        return module.forward

    __hash__, __eq__ = object.__hash__, object.__eq__


@pytest.fixture
def x():
    return torch.randint(CLASSES, (2, 5))


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def test_the_head_fuses_and_trains_as_before(x):
    model, recorder = Model(), Recorder()
    plain = copy.deepcopy(model)
    assert fusepass.prepare(model, backend=recorder) is model
    got, expected = model(x, labels=x), plain(x, labels=x)
    assert_close(got, expected | {"logits": None})
    (got["loss"] + expected["loss"]).backward()
    assert_close(gradients(model), gradients(plain))
    assert (recorder.report[0]["module"], recorder.report[0]["fused"]) == (
        "head",
        "matmul+bias+cross_entropy",
    )


def test_logits_go_only_in_training_with_labels(x):
    model = Model()
    expected = model(x)["logits"]
    fusepass.prepare(model, backend="eager")
    assert model(x, x)["logits"] is None
    assert model.forward(x, labels=x)["logits"] is None
    assert_close(model(x)["logits"], expected)
    assert_close(model(x, None)["logits"], expected)
    assert_close(model.eval()(x, x)["logits"], expected)


@pytest.mark.parametrize(
    "output",
    [
        Named,
        Fields,
        Output,
        lambda logits, loss: (loss, logits, "cache"),
        lambda logits, loss: (logits, loss),
        lambda logits, loss: loss,
    ],
)
def test_each_kind_of_output_keeps_its_form(output, x):
    model, graphs = Model(output), Graphs()
    loss = F.cross_entropy(model.head(model.embed(x)).flatten(0, 1), x.flatten())
    assert fusepass.prepare(model, backend=graphs)(x, x) == output(logits=None, loss=loss)
    assert graphs == [[()]]


@pytest.mark.parametrize(
    "output",
    [
        lambda logits, loss: {"logits": logits},
        lambda logits, loss: Named(logits, None),
        lambda logits, loss: (logits, logits),
        lambda logits, loss: logits,
    ],
)
def test_logits_stay_where_there_is_no_loss(output, x):
    model = Model(output)
    expected = model(x, x)
    assert_close(fusepass.prepare(model, backend="eager")(x, x), expected)


@pytest.mark.skipif(not _dynamo.RESUMES_IN_CALLERS, reason="this torch writes the logits after a break")
def test_a_graph_break_before_the_head_does_not_bring_the_logits_back(x):
    model, graphs, recorder = Model(), Graphs(), Recorder()
    model.embed.register_forward_hook(torch.compiler.disable(lambda *_: None))
    fusepass.prepare(model, backend=graphs)(x, x)
    assert graphs == [[(2, 5, 8)], [()]]
    fusepass.prepare(model, backend=recorder)(x, x)
    assert recorder.report[0]["module"] == "head"


def test_a_checkpointed_layer_with_a_side_effect_is_compiled(x):
    model, graphs, seen = Model(), Graphs(), []
    model.embed.forward = functools.partial(
        checkpoint, lambda x: seen.append(1) or F.embedding(x, model.embed.weight), use_reentrant=False
    )
    fusepass.prepare(model, backend=graphs, fullgraph=True)(x, x)
    assert (graphs, seen) == ([[()]], [1])
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
    assert not torch._dynamo.config.nested_graph_breaks


def test_decoding_is_not_compiled_but_evaluation_is(x):
    graphs = Graphs()
    model = fusepass.prepare(Model().eval(), backend=graphs)
    with torch.no_grad():
        model(x, cache=object())
        assert not graphs
        model(x)
        assert graphs == [[(2, 5, CLASSES)]]


def test_models_do_not_share_a_recompile_limit(x):
    with torch._dynamo.config.patch(recompile_limit=1):
        for graphs in Graphs(), Graphs():
            fusepass.prepare(Model(), backend=graphs)(x, x)
            assert graphs == [[()]]


def wrap_method(model):
    """As accelerate adds autocast."""
    function = model.forward.__func__
    model.forward = types.MethodType(functools.wraps(function)(lambda *a, **k: function(*a, **k)), model)


def wrap_callable(model):
    model.forward = functools.partial(model.forward)


def prepare(model):
    fusepass.prepare(model, backend="eager")


ORDERS = [
    (prepare,),
    (prepare, prepare),
    (prepare, wrap_method),
    (wrap_method, prepare),
    (wrap_callable, prepare),
    (wrap_method, prepare, wrap_method),
    (prepare, wrap_method, prepare),
]


@pytest.mark.parametrize("steps", ORDERS, ids=lambda steps: "-".join(step.__name__ for step in steps))
def test_among_other_wrappers_of_forward(steps, x):
    model = Model()
    signature, expected = inspect.signature(model.forward), model(x, x)
    for step in steps:
        step(model)
    assert inspect.signature(model.forward) == signature
    other = copy.deepcopy(model)
    nn.init.zeros_(model.head.weight)
    assert_close(other(x, x), expected | {"logits": None})
    assert model(x, x)["loss"] != expected["loss"]
    assert_close(fusepass.prepare(other, keep_logits=True, backend="eager")(x, x), expected)


def test_saving_and_loading(x):
    model, file = Model(), io.BytesIO()
    state, expected = copy.deepcopy(model.state_dict()), model(x, x) | {"logits": None}
    fusepass.prepare(model, backend="eager")(x, x)
    assert_close(model.state_dict(), state)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(model.head.weight)
    assert_close(loaded(x, x), expected)
    model.load_state_dict(state)
    assert_close(model(x, x), expected)


def test_inside_other_compiled_code_and_export(x):
    inner, outer = Graphs(), Graphs()
    model = fusepass.prepare(Model(), backend=inner)
    assert torch.compile(model, backend=outer, fullgraph=True)(x, x)["logits"] is None
    exported = torch.export.export(model.eval(), (x,)).module()
    assert (inner, outer) == ([], [[()]])
    assert_close(exported(x), model(x))


def test_data_parallel_is_refused(monkeypatch):
    """Its copies would all run the first GPU's weights."""
    gpus = mock.Mock(side_effect=lambda tensors, devices, *_, **__: [tensors for _ in devices])
    monkeypatch.setattr(sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", gpus)
    with pytest.raises(RuntimeError, match=r"nn.DataParallel cannot copy .* as with torchrun"):
        nn.parallel.replicate(fusepass.prepare(Model()), [0, 1])


def test_a_method_keeps_its_results(x):
    graphs = Graphs()

    class Trainer:
        model = Model()

        @functools.partial(fusepass.prepare, backend=graphs, fullgraph=True)
        def step(self, tokens):
            return self.model(tokens, tokens)

    assert_close(Trainer().step(x), Trainer.model(x, x))
    assert list(inspect.signature(Trainer().step).parameters) == ["tokens"]
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("keywords", "labels", "cuda_graphs"),
    [
        ({}, "cross_entropy", None),
        ({"mode": "reduce-overhead", "options": {"fallback_random": True}}, "cross_entropy", True),
        ({"options": {"fusepass.prefer": "speed"}}, "", None),
    ],
)
def test_the_backend_prefers_memory_and_gets_the_keywords(keywords, labels, cuda_graphs, monkeypatch):
    seen = {}

    def compile_fx(module, inputs, config_patches):
        seen.update(config_patches, code=module.code)
        return module.forward

    monkeypatch.setattr(_inductor, "compile_fx", compile_fx)
    model, x = Model(), torch.randint(CLASSES, (2, 64))
    model.embed, model.head = nn.Embedding(CLASSES, 1024), nn.Linear(1024, 2**13, bias=False)
    fusepass.prepare(model, **keywords)(x, x)
    assert seen["post_grad_custom_pre_pass"].fusion.prefer == ("memory" if labels else "speed")
    assert seen.get("triton.cudagraphs") is cuda_graphs
    assert not labels or "fusepass" in seen["code"]


@pytest.mark.parametrize(
    ("args", "keywords", "error", "message"),
    [
        (("gpt2",), {}, TypeError, "takes a torch.nn.Module or a function, not 'gpt2'"),
        ((Model,), {}, TypeError, "takes a torch.nn.Module or a function, not <class"),
        ((Model(), "max-autotune"), {}, TypeError, "`keep_logits` is True or False, not 'max-autotune'"),
        ((Model(),), {"keep_logit": True}, TypeError, "takes keep_logits .* but not 'keep_logit'"),
        ((Model(),), {"mode": "fast"}, RuntimeError, "Unrecognized mode=fast"),
    ],
)
def test_wrong_arguments_leave_the_model_as_it_was(args, keywords, error, message):
    with pytest.raises(error, match=message):
        fusepass.prepare(*args, **keywords)
    assert not isinstance(args[0], nn.Module) or vars(args[0]).keys() == vars(Model()).keys()


def test_given_only_keywords_it_is_a_decorator():
    recorder = Recorder()

    @fusepass.prepare(backend=recorder)
    def step(x):
        return (x @ x).relu()

    torch.testing.assert_close(step(torch.eye(4)), torch.eye(4))
    assert [row["fused"] for row in recorder.report] == ["matmul+relu"]


def test_a_hook_that_is_added_after_the_first_call_runs(x):
    model = Model()
    plain = copy.deepcopy(model)
    fusepass.prepare(model, backend="eager")(x)
    for each in model, plain:
        each.embed.register_forward_hook(lambda module, args, y: 2 * y)
    assert_close(model(x), plain(x))


def test_each_row_goes_through_the_adapter_that_is_named_for_it():
    def config(rank):
        return peft.LoraConfig(r=rank, target_modules=["0"], init_lora_weights=False)

    model = peft.get_peft_model(nn.Sequential(nn.Linear(6, 8), nn.GELU()), config(4), "one")
    model.add_adapter("two", config(2))
    plain, x, names = copy.deepcopy(model.eval()), torch.randn(3, 5, 6), ["two", "__base__", "one"]
    fusepass.prepare(model, backend="eager")(x)
    assert_close(model(x, adapter_names=names), plain(x, adapter_names=names))


def test_a_full_backward_hook_runs(x):
    model = Model()
    plain = copy.deepcopy(model)
    for each in fusepass.prepare(model, backend=Recorder()), plain:
        each.head.register_full_backward_hook(lambda module, grads, _: (3 * grads[0],))
        each(x, x)["loss"].backward()
    assert_close(gradients(model), gradients(plain))


def test_a_shallow_copy_runs_its_own_layers(x):
    other = copy.copy(fusepass.prepare(Model(), backend="eager"))
    other._modules = other._modules | {"head": nn.Linear(8, CLASSES)}
    assert_close(other(x)["logits"], other.head(other.embed(x)))
    assert other(x, x)["logits"] is None


def test_del_frees_the_weights_at_once():
    model = fusepass.prepare(Model(), backend="eager")
    weight = weakref.ref(model.head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_it_keeps_its_class_for_those_who_ask_by_name_and_its_slices_work():
    model, x = fusepass.prepare(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend="eager"), torch.randn(2, 4)
    assert isinstance(model, nn.Sequential) and str(type(model)) == str(nn.Sequential)
    assert_close(model[:1](x), model[0](x))


def test_a_late_global_hook_runs_and_the_model_is_compiled_again_after_it(x):
    model, graphs = Model(), Graphs()
    plain = copy.deepcopy(model)
    fusepass.prepare(model, backend=graphs)(x)
    doubling = nn.modules.module.register_module_forward_hook(
        lambda _, args, y: 2 * y if torch.is_tensor(y) else y
    )
    with doubling, pytest.warns(UserWarning, match="late global hook"):
        assert_close(model(x), plain(x))
    assert_close(model(x), plain(x))
    assert len(graphs) == 1


def test_a_lazy_module_stays_prepared_once_it_has_its_sizes():
    graphs, x = Graphs(), torch.randn(2, 4)
    model = fusepass.prepare(nn.LazyLinear(8), backend=graphs)
    assert_close(model(x), F.linear(x, model.weight, model.bias))
    model(x[:1])
    assert isinstance(model, nn.Linear) and len(graphs) == 2


def test_parametrizations_can_be_removed():
    model, x, graphs = nn.utils.parametrizations.weight_norm(nn.Linear(4, 8)), torch.randn(2, 4), Graphs()
    expected = model(x)
    assert_close(fusepass.prepare(model, backend=graphs)(x), expected)
    assert_close(nn.utils.parametrize.remove_parametrizations(model, "weight")(x), expected)
    assert len(graphs) == 2


def test_the_report_names_no_line_of_fusepasss_own():
    recorder = Recorder()
    fusepass.prepare(nn.Linear(4, 4), backend=recorder)(torch.randn(2, 4))
    assert recorder.report[0]["source"] is None
