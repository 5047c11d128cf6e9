"""Compares towers with transformers' PyTorch models, on real weights or any others."""

import argparse
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, UInt8

from data_pipelines.batching.collate import TowerLayout
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import IMAGE_TEXT, Example, Task
from mmprompt_jax.config import to_settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.network import Child, _by_modality
from mmprompt_jax.pretrained import backbones

Outputs = dict[str, Float[np.ndarray, "B D"]]

TEXTS = ["a quiet farm hides a loud secret .", "rain"]
PAIRS = [
    ("sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small", 84),
    ("google-bert/bert-base-uncased", "google/vit-base-patch16-224", 224),
    ("FacebookAI/roberta-base", "google/vit-base-patch16-224", 96),
]


def pixels_of(size: int) -> UInt8[np.ndarray, "B size size 3"]:
    return np.random.default_rng(0).integers(0, 256, (len(TEXTS), size, size, 3), np.uint8)


def ours(text: str, image: str, size: int) -> Outputs:
    """Returns each tower's pooled output. For CLIP, `text` and `image` are the same."""
    names = {"name": text} if text == image else {"name": "", "text": text, "image": image}
    backbone = backbones.describe(to_settings({"backbone": names, "data.image_size": size}))
    tokenizer, weights = backbones.read_tokenizer(backbone), backbone.read_weights()["backbone"]
    tokens = [np.array(tokenizer.encode(words).ids) for words in TEXTS]
    assert backbone.image_rule is not None
    layout = TowerLayout(backbone.image_rule, backbone.text_spec.positions, 0, 0)
    examples = list(map(Example, tokens, pixels_of(size)))
    batch = layout.collate(examples, np.zeros(0), Shape(0, len(TEXTS), 16))

    problem = Problem(Task("single_label", (), ""), IMAGE_TEXT, backbone.module.encoders)

    def run(tower: Child) -> np.ndarray:
        def apply(params: dict) -> jax.Array:
            context = Context(problem, _by_modality(batch))
            tokens: Any = tower.module.apply({"params": params}, tower.name, context)
            return tokens.mean()

        return np.asarray(jax.jit(apply)(weights[tower.name]))

    return {tower.name: run(tower) for tower in backbone.module.towers}


def theirs(text: str, image: str, size: int) -> Outputs:
    import torch
    import transformers
    from transformers import image_utils

    words = transformers.AutoTokenizer.from_pretrained(text)(
        TEXTS, padding=True, return_tensors="pt"
    )
    words = {key: words[key] for key in ("input_ids", "attention_mask")}
    text_model, image_model = map(transformers.AutoModel.from_pretrained, (text, image))
    family = image_model.config.model_type
    prefix = {"vit": "IMAGENET_STANDARD", "dinov2": "IMAGENET_DEFAULT", "clip": "OPENAI_CLIP"}[
        family
    ]
    mean, std = (getattr(image_utils, f"{prefix}_{name}") for name in ("MEAN", "STD"))
    pixels = torch.tensor((pixels_of(size) / 255 - mean) / std).float().permute(0, 3, 1, 2)
    resize = {} if family == "dinov2" else {"interpolate_pos_encoding": True}
    with torch.no_grad():
        if family == "clip":
            said = text_model.text_projection(text_model.text_model(**words).pooler_output)
            seen = image_model.vision_model(pixels, **resize).pooler_output
            seen = image_model.visual_projection(seen)
        else:
            mask = words["attention_mask"][..., None]
            said = (text_model(**words).last_hidden_state * mask).sum(1) / mask.sum(1)
            seen = image_model(pixels, **resize).last_hidden_state[:, 0]
    return {"text": said.numpy(), "image": seen.numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clip", help="a CLIP model to check, in place of the usual towers")
    clip = parser.parse_args().clip
    for text, image, size in [(clip, clip, 224)] if clip else PAIRS:
        found, expected = ours(text, image, size), theirs(text, image, size)
        for tower, name in ("text", text), ("image", f"{image} at {size} px"):
            error = np.abs(found[tower] - expected[tower]).max() / np.abs(expected[tower]).max()
            print(f"{name}: relative error {error:.1e}")
            if not error < 1e-4:
                raise SystemExit("That is over 1e-4.")


if __name__ == "__main__":
    main()
