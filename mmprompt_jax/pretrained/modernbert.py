"""ModernBERT's weight map. It has no biases, so ours are zero."""

import numpy as np

from data_pipelines.errors import UserError
from mmprompt_jax.models.embeddings import TextSpec
from mmprompt_jax.models.towers import TextTower
from mmprompt_jax.pretrained import parts
from mmprompt_jax.pretrained.source import Config, Source, Tensors

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def text_tower(source: Source, max_text_length: int) -> parts.Mapped:
    config = source.config
    for key in "norm_bias", "attention_bias", "mlp_bias":
        config.require(key, False)
    depth, every = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [_LOCAL if n % every else _GLOBAL for n in range(depth)]
    if len(kinds) != depth or set(kinds) - {_GLOBAL, _LOCAL}:
        raise UserError(f"{config.origin}: layer_types needs {_GLOBAL} or {_LOCAL} for each layer.")
    spec = parts.encoder_spec(
        config,
        pre_norm=True,
        epsilon=config.get("norm_eps", 1e-5),
        activation=config.require("hidden_activation", "gelu"),
        gated=True,
        first_norm=False,
        rotary=tuple(_rotary_base(config, kind) for kind in kinds),
        windows=tuple(config["local_attention"] // 2 * (kind == _LOCAL) for kind in kinds),
    )
    positions = min(max_text_length, config["max_position_embeddings"])
    text_spec = TextSpec(config["vocab_size"], positions, spec.epsilon, absolute=False)
    tower = TextTower(spec, text_spec, parts.pooling(source))
    return tower, lambda tensors: _weights(tensors.without_prefix("model."), tower), source


def _rotary_base(config: Config, kind: str) -> float:
    """transformers 5 writes `rope_parameters`, and the published models have the older keys."""
    config.require("rope_scaling", None)
    stated = Config(config.origin, (config.get("rope_parameters") or {}).get(kind) or {})
    stated.require("rope_type", "default")
    older = config.get("local_rope_theta") if kind == _LOCAL else None
    return float(stated.get("rope_theta") or older or config["global_rope_theta"])


def _weights(tensors: Tensors, tower: TextTower) -> parts.Params:
    d, m = tower.spec.width, tower.spec.mlp_width

    def norm(name: str) -> parts.Params:
        return {"scale": tensors.take(f"{name}.weight", d), "bias": np.zeros(d, np.float32)}

    def dense(name: str, inputs: int, outputs: int) -> parts.Params:
        return tensors.plus({f"{name}.bias": np.zeros(outputs)}).dense(name, inputs, outputs)

    def layer(n: int) -> parts.Params:
        joined = tensors.take(f"layers.{n}.attn.Wqkv.weight", 3 * d, d)
        return {
            **({"attention_norm": norm(f"layers.{n}.attn_norm")} if n else {}),
            **parts.query_key_value(joined, np.zeros(3 * d, np.float32)),
            "output": dense(f"layers.{n}.attn.Wo", d, d),
            "mlp_norm": norm(f"layers.{n}.mlp_norm"),
            "mlp_in": dense(f"layers.{n}.mlp.Wi", d, 2 * m),
            "mlp_out": dense(f"layers.{n}.mlp.Wo", m, d),
        }

    words = tensors.take("embeddings.tok_embeddings.weight", tower.text_spec.vocabulary, d)
    layers = {f"layer_{n}": layer(n) for n in range(tower.spec.depth)}
    return {
        "embeddings": {"words": words, "norm": norm("embeddings.norm")},
        "encoder": {**layers, "final_norm": norm("final_norm")},
    }
