"""`prepare` for serving: what compiles how often, and that the results are eager's."""

import copy
import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import fusepass
from fusepass._compat._dynamo import TRACES_ONE_AS_ANY
from tests.helpers import ROOT
from tests.trainers.models import CLASSES, llama

ENCODER_GRAPHS = 1 if TRACES_ONE_AS_ANY else 2
TEXTS = ["a", "b a c c a b", "c a b", "a a a a b b b b c c c c", "b c"]


class Counter(list):
    """A backend that keeps its graphs, and runs what AOTAutograd makes of them."""

    def __call__(self, module, inputs):
        self.append(module)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    __hash__, __eq__ = object.__hash__, object.__eq__


def bert(kind=transformers.BertModel):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=CLASSES, initializer_range=0.2, **sizes)).eval()


def tokenizer(**settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    return transformers.BertTokenizer(
        {word: index for index, word in enumerate(words)}, model_max_length=64, **settings
    )


def texts(*lengths, side="right"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, CLASSES, mask.shape) * mask, "attention_mask": mask}


def prepared(model):
    graphs = Counter()
    return copy.deepcopy(model), fusepass.prepare(model, backend=graphs), graphs


def assert_generates_the_same(model, plain, inputs, tokens, **settings):
    settings |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    got, expected = (
        model.generate(**inputs, cache_implementation="static", **settings),
        plain.generate(**inputs, **settings),
    )
    assert_close((got.sequences, got.logits), (expected.sequences, expected.logits))


@torch.no_grad()
def test_one_sentence_warms_up_every_batch_with_or_without_padding():
    plain, model, graphs = prepared(bert())
    for lengths in [(5,), (9, 9), (2, 32, 17), (2,), (4, 4, 4, 1), (64,)]:
        inputs = texts(*lengths)
        assert_close(model(**inputs), plain(**inputs))
        assert vars(inputs["input_ids"]) == {}
    assert len(graphs) == ENCODER_GRAPHS


@torch.no_grad()
def test_an_input_that_is_broadcast_over_the_batch_stays_so():
    plain, model, _ = prepared(bert())
    for lengths in [(5,), (6, 3, 6)]:
        inputs = texts(*lengths) | {"position_ids": torch.arange(max(lengths))[None] + 1}
        assert_close(model(**inputs), plain(**inputs))


def test_a_pipeline_compiles_its_model_once():
    classify = transformers.pipeline(
        "text-classification",
        bert(transformers.BertForSequenceClassification),
        tokenizer=tokenizer(),
        device="cpu",
    )
    expected, graphs = classify(TEXTS), Counter()
    assert fusepass.prepare(classify, backend=graphs) is classify
    for got in classify(TEXTS), classify(TEXTS, batch_size=2):
        assert got == [pytest.approx(each, abs=1e-6) for each in expected]
    assert len(graphs) == ENCODER_GRAPHS


def test_prefill_and_decoding_compile_once_each():
    plain, model, graphs = prepared(llama(num_key_value_heads=1).eval())
    for lengths, tokens in [((5,), 3), ((9,), 3), ((2,), 20)]:
        assert_generates_the_same(model, plain, texts(*lengths), tokens)
        assert len(graphs) == 2
    for lengths, tokens in [((3, 6), 3), ((9, 2, 4), 30)]:
        assert_generates_the_same(model, plain, texts(*lengths, side="left"), tokens)
        assert len(graphs) == 4


@pytest.mark.slow
def test_an_encoder_and_its_decoder_are_both_compiled():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=CLASSES, decoder_start_token_id=0, **sizes)
    plain, model, graphs = prepared(transformers.T5ForConditionalGeneration(config).eval())
    for length, tokens in (5, 4), (9, 7):
        assert_generates_the_same(model, plain, texts(length), tokens)
        assert len(graphs) == 3


def test_generating_with_a_dynamic_cache_compiles_nothing():
    (plain, model, graphs), inputs = prepared(llama().eval()), texts(5)
    assert_close(model.generate(**inputs, max_new_tokens=3), plain.generate(**inputs, max_new_tokens=3))
    assert not graphs


@pytest.mark.slow
def test_a_trainer_compiles_once_for_training_and_once_for_evaluation():
    rows = [texts(length)["input_ids"][0].tolist() for length in (5, 9, 3, 12, 7, 4, 15, 6)]
    data = [{"input_ids": row, "attention_mask": [1] * len(row), "labels": row} for row in rows]

    def train(model):
        sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "num_train_epochs": 2}
        args = transformers.TrainingArguments(
            **sizes,
            eval_strategy="epoch",
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            report_to="none",
        )
        trainer = transformers.Trainer(
            model, args, transformers.DataCollatorForSeq2Seq(tokenizer()), data, data[:5]
        )
        trainer.train()
        return [log[key] for log in trainer.state.log_history for key in ("loss", "eval_loss") if key in log]

    plain, model, graphs = prepared(llama())
    assert train(model) == pytest.approx(train(plain), rel=1e-5)
    assert len(graphs) == 2


@pytest.mark.slow
def test_the_page_on_serving_runs_and_its_warm_ups_are_enough():
    """Folders with the names of its models hold tiny ones."""
    library = pytest.importorskip("sentence_transformers")
    page = (ROOT / "docs" / "serving.md").read_text()
    names = dict.fromkeys(re.findall(r'"([\w-]+/[\w-]+)"', page))
    models = bert(), bert(transformers.BertForSequenceClassification), llama()
    for name, model in zip(names, models, strict=True):
        model.save_pretrained(name)
        tokenizer(model_input_names=["input_ids", "attention_mask"]).save_pretrained(name)
    plain = library.SentenceTransformer(encoder := next(iter(names)), device="cpu")
    plain.append(library.sentence_transformer.modules.Normalize()).save(encoder)

    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), made := {})

    assert {"matmul+bias+gelu", "attention"} <= {row["fused"] for row in fusepass.backend_report()}
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in 1, 2, 5:
            assert_close(made["embedder"].encode(TEXTS, batch_size=batch), plain.encode(TEXTS))
        made["writer"].generate(**texts(33), max_new_tokens=40, cache_implementation="static")


@pytest.mark.slow
def test_generation_runs_on_the_kernels():
    plain = llama(num_key_value_heads=1).eval()
    model = fusepass.prepare(copy.deepcopy(plain), options={"fusepass.always": True})
    assert_generates_the_same(model, plain, texts(5), 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_generates_the_same(model, plain, texts(33), 20)
    assert any("silu" in (row["fused"] or "") for row in fusepass.backend_report())
