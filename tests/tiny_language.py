"""Tiny language models with random weights, and data with features for them to learn."""

import csv
import json
import pathlib

import numpy as np
import safetensors.numpy
import tokenizers

import mmprompt_jax

REFERENCE = pathlib.Path(__file__).parent / "reference/qap"
THINGS = ["cat", "dog", "car", "hat", "cup", "box", "pen", "bus", "key", "bag"]
COLOURS = ["red", "green", "blue", "black", "white"]
WORDS = [
    *("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "?", ".", "yes", ":", "no", "'", "[", "]"),
    *("question", "answer", "subtitles", "is", "it", "what", "the", "mask", *THINGS, *COLOURS),
]
DEBERTA = {
    "model_type": "deberta-v2",
    "relative_attention": True,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "conv_kernel_size": 3,
    "conv_act": "gelu",
}


def sizes(vocabulary, width, depth, heads, mlp_width, positions):
    keys = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
    return dict(
        zip(keys, (vocabulary, width, depth, heads), strict=True),
        intermediate_size=mlp_width,
        max_position_embeddings=positions,
    )


def tokenizer(words=WORDS):
    vocabulary = {word: number for number, word in enumerate(words)}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.normalizer = tokenizers.normalizers.BertNormalizer()
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.add_special_tokens(words[:5])
    return made


def write_model(folder, config, tensors=None, words=WORDS):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer(words).save(str(folder / "tokenizer.json"))
    if tensors:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def write_deberta(folder, depth=4):
    """The reference model, or its first layers."""
    stored = safetensors.numpy.load_file(REFERENCE / "qap_tiny.safetensors")
    tensors = {name[6:]: x for name, x in stored.items() if name.startswith("param/")}
    config = {**DEBERTA, **sizes(50, 32, depth, 4, 64, 32), "position_buckets": 8}
    return write_model(folder, config, tensors)


def write_bert(folder, family="bert", words=WORDS):
    """Two layers, with weights large enough for one token to affect another."""
    rng, width = np.random.default_rng(0), 32
    transform = {
        "bert": ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
        "roberta": ("lm_head.dense", "lm_head.layer_norm"),
    }[family]
    dense, norms = [transform[0]], [transform[1], f"{family}.embeddings.LayerNorm"]
    for layer in (f"{family}.encoder.layer.{number}" for number in range(2)):
        parts = "self.query", "self.key", "self.value", "output.dense"
        dense += [f"{layer}.attention.{part}" for part in parts]
        dense += [f"{layer}.intermediate.dense", f"{layer}.output.dense"]
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    tensors = {f"{name}.weight": rng.normal(0, width**-0.5, (width, width)) for name in dense}
    tensors |= {f"{name}.weight": rng.normal(1, 0.1, width) for name in norms}
    tensors |= {f"{name}.bias": rng.normal(0, 0.1, width) for name in dense + norms}
    for name, rows, std in ("word", len(words), 0.3), ("position", 66, 0.1), ("token_type", 1, 0.1):
        tensors[f"{family}.embeddings.{name}_embeddings.weight"] = rng.normal(0, std, (rows, width))
    config = {"model_type": family, **sizes(len(words), width, 2, 2, width, 66)}
    return write_model(folder, config, {n: x.astype(np.float32) for n, x in tensors.items()}, words)


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def config(name, data, backbone, **changes):
    """Write a key's dots as double underscores."""
    values = {
        "data.path": str(data),
        "data.max_text_length": 24,
        "backbone.name": str(backbone),
        "runtime.max_shapes": 1,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
    return mmprompt_jax.load_config(f"qap/{name}", values)
