"""Writes tiny random towers and what transformers computes with them. Needs torch.

Run from the root: python -m tests.reference.towers.make
"""

import json
import pathlib
import shutil

import torch
import transformers as hf
from safetensors.numpy import save_file
from safetensors.torch import load_file

from benchmarks.tower_parity import SHORT, theirs

HERE = pathlib.Path(__file__).parent
VILT = HERE.parent / "vilt/backbone"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "intermediate_size": 24, "vocab_size": 47, "max_position_embeddings": 20}
IMAGE = {**SIZES, "intermediate_size": 24, "image_size": 20, "patch_size": 4}
CLIP_TEXT = {**TEXT, "bos_token_id": 2, "eos_token_id": 3}
LONG_TEXT = {**TEXT, "max_position_embeddings": 170}
MODERN = {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8}
SPECIAL = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep", "decoder_start")}
WHISPER = {
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    "d_model": 16,
    "encoder_layers": 2,
    "encoder_ffn_dim": 24,
    "num_mel_bins": 20,
    "decoder_layers": 0,
    "vocab_size": 2,
    "max_target_positions": 2,
    "max_source_positions": 50,  # One second.
}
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
    save(models)
    torch.save(load_file(HERE / "bert/model.safetensors"), HERE / "bert.bin")
    expected = {
        f"{text}+{image}/{kind}": theirs(kind, str(HERE / name), size, SHORT)
        for text, image, size in PAIRS
        for kind, name in [("text", text), ("image", image)]
    }
    save_file(expected | further_families(), HERE / "expected.safetensors")


def further_families():
    torch.manual_seed(1)
    distilled = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "vocab_size": 47}
    models = {
        "distilbert": hf.DistilBertForMaskedLM(
            hf.DistilBertConfig(**distilled, max_position_embeddings=20)
        ),
        "mpnet": hf.MPNetModel(hf.MPNetConfig(**LONG_TEXT), add_pooling_layer=False),
        "modernbert": hf.ModernBertForMaskedLM(hf.ModernBertConfig(**LONG_TEXT | MODERN | SPECIAL)),
        "siglip": hf.SiglipModel(
            hf.SiglipConfig(text_config={**CLIP_TEXT, "projection_size": 8}, vision_config=IMAGE)
        ),
        "whisper": hf.WhisperModel(hf.WhisperConfig(**WHISPER, **SPECIAL)),
    }
    save(models)
    hf.WhisperFeatureExtractor(feature_size=20, chunk_length=1).save_pretrained(HERE / "whisper")
    # As SigLIP 2's does, this tokenizer keeps capitals, and pads with another id than the config's.
    tokenizer = json.loads((VILT / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    (HERE / "siglip/tokenizer.json").write_text(json.dumps(tokenizer))
    (HERE / "siglip/tokenizer_config.json").write_text('{"pad_token": "[MASK]"}')
    (HERE / "modernbert/tokenizer_config.json").write_text('{"pad_token": "[PAD]"}')
    towers = [("text", name) for name in models if name != "whisper"]
    return {
        f"{name}/{kind}": theirs(kind, str(HERE / name), 28)
        for kind, name in [*towers, ("image", "siglip"), ("audio", "whisper")]
    } | prompted(models["mpnet"].eval(), models["modernbert"].model.eval())


@torch.no_grad()
def prompted(mpnet, modernbert):
    """Puts 6 rows in front of 14 tokens. In ModernBERT's local layers those rows have no window."""
    rows, ids = torch.randn(1, 6, 16), torch.arange(5, 19)[None]
    relative = mpnet.encoder(torch.cat([rows, mpnet.embeddings(ids)], 1))[0]
    places = torch.arange(-6, 14)
    near = ((places - places[:, None]).abs() <= 4) | (places < 0) | (places[:, None] < 0)
    rotary = modernbert(
        inputs_embeds=torch.cat([rows, modernbert.embeddings.tok_embeddings(ids)], 1),
        attention_mask={"full_attention": None, "sliding_attention": near[None, None]},
    ).last_hidden_state
    return {
        "mpnet/prompt": rows.numpy(),
        "mpnet/prompted": relative[:, 6:].mean(1).numpy(),
        "modernbert/prompt": modernbert.embeddings.norm(rows).numpy(),
        "modernbert/prompted": rotary[:, 6:].mean(1).numpy(),
    }


def save(models):
    for name, model in models.items():
        for parameter in model.parameters():  # So that no bias is 0 and no scale is 1.
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(HERE / name)
        if name not in ("vit", "dinov2", "whisper"):
            for file in "tokenizer.json", "tokenizer_config.json":
                shutil.copyfile(VILT / file, HERE / name / file)


if __name__ == "__main__":
    main()
