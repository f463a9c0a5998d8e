"""Tiny random language models, and what shows that their logits are gone."""

import torch
import transformers

from fusepass.engine.nodes import is_tensor, val

CLASSES = 211


def llama(classes=CLASSES, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    # At the default scale every token is about as likely, and a wrong loss would look right.
    config = transformers.LlamaConfig(vocab_size=classes, **{"initializer_range": 0.2} | sizes | settings)
    return transformers.LlamaForCausalLM(config)


def batch():
    """The second row is padded."""
    tokens, mask = torch.randint(CLASSES, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_no_logits(recorder):
    """The head is fused, and no tensor of the forward has a value for each token and class."""
    assert any("cross_entropy" in (row["fused"] or "") for row in recorder.report), recorder.report
    values = [val(node) for module in recorder.forward for node in module.graph.nodes if is_tensor(node)]
    assert [x.shape for x in values if x.shape[-1:] == (CLASSES,) and x.shape != (32, CLASSES)] == []
