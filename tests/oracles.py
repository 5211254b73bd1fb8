"""What transformers and PEFT compute, one example at a time."""

import json

import peft
import torch
import transformers

import support
from meshloom.core.recipe import registry


def save_tiny(folder, family="llama", dtype=torch.float32, shard_size="5GB", **config):
    """Write a random model with transformers' own code. No parameter is left at a constant."""
    plugin = registry.MODELS.load(family)
    torch.manual_seed(0)
    ends = {"bos_token_id": None, "eos_token_id": 256}
    values = {**plugin.tiny, "vocab_size": support.VOCABULARY, **ends, **config}
    model = plugin.model_class(plugin.model_class.config_class(**values))
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def from_source(folder, source, *overrides):
    """The tiny recipe, starting from stored weights."""
    model = json.dumps({"source": str(source), "tokenizer": "bytes"})
    return support.tiny_recipe(folder, f"model={model}", *overrides)


def load(source, adapter=None):
    config = transformers.AutoConfig.from_pretrained(source)
    eager = {"experts_implementation": "eager"} if hasattr(config, "num_experts") else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **eager)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def backward(model, rows, extra=None):
    """Leave the gradient of the mean loss over all labels of `rows`, and return that loss."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    total = 0.0
    for row, count in zip(rows, counts, strict=True):
        ids, labels = (torch.tensor([list(row[key])]) for key in ("input_ids", "labels"))
        loss = model(input_ids=ids, labels=labels).loss
        ((loss + extra(ids) if extra else loss) * count / sum(counts)).backward()
        total += loss.item() * count / sum(counts)
    return total


def our_name(name):
    return name.removeprefix("base_model.model.").removesuffix(".default.weight")


def gradients(model):
    return {our_name(n): p.grad for n, p in model.named_parameters() if p.requires_grad}


def parameters(model):
    return {our_name(n): p.detach() for n, p in model.named_parameters() if p.requires_grad}


def logits(model, ids):
    with torch.no_grad():
        return model(input_ids=ids).logits
