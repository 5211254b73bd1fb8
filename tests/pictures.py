"""Tiny vision-language models and their data, with transformers' own as the oracle."""

import io
import json
import random
from types import SimpleNamespace

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor

import support
from meshloom.core.recipe import registry
from meshloom.core.recipe.loading import parse_recipe, with_overrides
from meshloom.data.text.tokenize.tokenizer import load_tokenizer

IMAGE = 257
_GRID = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_GRID]

# Like SmolVLM's, it writes a space before text and none before an image.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def source(folder, family, **changes):
    """Write a random model with transformers, and return its folder. `...` leaves a key out."""
    backend = tokenizers.Tokenizer.from_str(load_tokenizer("bytes").state)
    marks = ["<|image>", "<image|>"] * (family == "gemma4_vision")
    backend.add_special_tokens(_SPECIAL + marks)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    declared = registry.MODELS.load(family)()
    sizes = {"vocab_size": 281, "initializer_range": 0.1, "pad_token_id": None}
    values = {k: v for k, v in {**declared.tiny, **sizes, **changes}.items() if v is not ...}
    config = dict(declared.configure({}, values, None))
    processor = declared.processor(config)
    del config["image_processor"]
    torch.manual_seed(0)
    model = declared.model_class(declared.model_class.config_class(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def noise(rng, width, height):
    pixels = np.frombuffer(rng.randbytes(width * height * 3), np.uint8)
    return Image.fromarray(pixels.reshape(height, width, 3))


def as_bytes(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_data(folder, counts=(1, 0, 2, 0, 0, 0, 0, 0, 1)):
    """A conversation for each count of images. A second image opens a second question."""
    rng, rows = random.Random(0), []
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for row, count in enumerate(counts):
        messages = []
        for turn in range(max(count, 1)):
            parts = [{"type": "text", "text": "what?"[: rng.randint(2, 5)]}]
            if count:
                name = f"pictures/{row}-{turn}.png"
                noise(rng, rng.randint(9, 40), rng.randint(9, 40)).save(folder / name)
                parts.insert(turn, {"type": "image", "image": name})
            answer = [{"type": "text", "text": "".join(rng.choices("abcdef", k=rng.randint(2, 9)))}]
            messages += [{"role": "user", "content": parts}]
            messages += [{"role": "assistant", "content": answer}]
        rows.append({"messages": messages})
    return support.write_rows(folder / "train.jsonl", rows)


def recipe(model, data, output, *overrides):
    values = {
        "model": {"source": str(model)},
        "data": {"train": str(data), "shuffle": False},
        "train": {"steps": 3, "batch_size": 3, "micro_batch_tokens": 120},
        "output": str(output),
    }
    fixed = "train.precision=fp32", "train.accelerator=cpu"
    return parse_recipe(with_overrides(values, [*fixed, *support.SGD, *overrides]))


def inputs(folder, family, messages, images, *, prompt=False):
    """What transformers' processor makes of a conversation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    resizer = registry.MODELS.load(family).image_processor.from_pretrained(folder)
    if not images:
        return dict(tokenizer(text, return_tensors="pt"))
    if family == "idefics3":
        processor = Idefics3Processor(resizer, tokenizer, image_seq_len=4)
        found = processor(images=[images], text=text, return_tensors="pt")
        return {key: found[key] for key in ("input_ids", "pixel_values")}
    # The whole processors of the others need torchvision, for videos.
    found, (first, *pieces) = dict(resizer(images, return_tensors="pt")), text.split("<image>")
    if family == "gemma4_vision":
        marks = SimpleNamespace(boi_token="<|image>", image_token="<image>", eoi_token="<image|>")
        spelled = [Gemma4Processor.replace_image_token(marks, found, n) for n in range(len(images))]
        del found["num_soft_tokens_per_image"]
    else:
        spelled = ["<image>" * n for n in (found["image_grid_thw"].prod(1) // 4).tolist()]
    text = first + "".join(image + piece for image, piece in zip(spelled, pieces, strict=True))
    ids = tokenizer(text, return_tensors="pt").input_ids
    return {**found, "input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}


def rows_of(data):
    """Each conversation with its images."""
    for line in data.read_text().splitlines():
        messages = json.loads(line)["messages"]
        names = [part["image"] for m in messages for part in m["content"] if "image" in part]
        yield messages, [Image.open(data.parent / name) for name in names]


def mean_loss(model, folder, family, rows):
    """Each row alone, with labels on what follows "assistant: " up to the end of that turn."""
    total = count = 0
    for messages, images in rows:
        given = inputs(folder, family, messages, images)
        ids = given["input_ids"][0].tolist()
        labels, opening = [-100] * len(ids), list(b"assistant: ")
        for at in range(len(opening), len(ids)):
            if ids[at - len(opening) : at] == opening:
                stop = ids.index(IMAGE + 3, at) + 1
                labels[at:stop] = ids[at:stop]
        logits, targets = model(**given).logits[0, :-1], torch.tensor(labels[1:])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += int((targets != -100).sum())
    return total / count
