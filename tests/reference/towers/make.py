"""Writes tiny random towers and what transformers computes with them. Needs torch.

Run from the root: python -m tests.reference.towers.make
"""

import pathlib
import shutil

import torch
import transformers as hf
from safetensors.numpy import save_file
from safetensors.torch import load_file

from benchmarks import tower_parity

HERE = pathlib.Path(__file__).parent
VILT = HERE.parent / "vilt/backbone"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 24, "vocab_size": 47, "max_position_embeddings": 20}
IMAGE = {**SIZES, "intermediate_size": 24, "image_size": 20, "patch_size": 4}
CLIP_TEXT = {**TEXT, "bos_token_id": 2, "eos_token_id": 3}
# Text model, image model and pixels: fewer, as many and more than the stored positions cover.
PAIRS = [("bert", "dinov2", 12), ("roberta", "vit", 20), ("clip", "clip", 28)]


def main():
    torch.manual_seed(0)
    models = {
        "bert": hf.BertModel(hf.BertConfig(**TEXT)),
        "roberta": hf.RobertaModel(hf.RobertaConfig(**TEXT, pad_token_id=1)),
        "vit": hf.ViTForImageClassification(hf.ViTConfig(**IMAGE)),
        "dinov2": hf.Dinov2Model(
            hf.Dinov2Config(**SIZES, image_size=20, patch_size=4, mlp_ratio=2)
        ),
        "clip": hf.CLIPModel(
            hf.CLIPConfig(text_config=CLIP_TEXT, vision_config=IMAGE, projection_dim=8)
        ),
    }
    for name, model in models.items():
        for parameter in model.parameters():  # So that no bias is 0 and no scale is 1.
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(HERE / name)
        for file in ("tokenizer.json", "tokenizer_config.json") * (name not in ("vit", "dinov2")):
            shutil.copyfile(VILT / file, HERE / name / file)
    torch.save(load_file(HERE / "bert/model.safetensors"), HERE / "bert.bin")
    expected = {
        f"{text}+{image}/{tower}": output.copy()
        for text, image, size in PAIRS
        for tower, output in tower_parity.theirs(str(HERE / text), str(HERE / image), size).items()
    }
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main()
