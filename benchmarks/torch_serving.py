"""Serves the demo's model in PyTorch, with an export's weights, behind the same server as ours.

It pads only to the longest text of a batch, and runs each tower only on the rows that need it.
"""

import logging
import sys
from collections.abc import Callable, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape
from mmprompt_jax.prediction import protocol, server
from mmprompt_jax.prediction.export_format import WEIGHTS, Export
from mmprompt_jax.prediction.predictor import Outputs, Predictor
from mmprompt_jax.runs.folder import RunFolder

HEADS = {"text": 12, "image": 6}
DEPTH = {"text": 6, "image": 12}
PROMPT_SCALE = 10
EPSILON = {"text": 1e-12, "image": 1e-6}
MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])


class TorchPredictor(Predictor):
    """Runs the demo's MiniLM and DINOv2, with attention-level prompts, in PyTorch."""

    def __init__(self, export: Export):
        super().__init__(export.description, CostModel(1, 0, 1, lambda *_: 1), accelerated=False)
        self.weights = {
            name: tensor.T.contiguous() if name.endswith("kernel") else tensor
            for name, tensor in safetensors.torch.load(export.read(WEIGHTS)).items()
        }
        self.shapes = []  # Nothing to compile.

    @torch.inference_mode()
    def outputs(self, split: MemorySplit, names: Sequence[str]) -> Outputs:
        """Returns the logits of all the examples, which run as one batch."""
        rows = len(split.index)
        longest = int(split.index.sizes["text"].max())
        batch = self.description.collate(Shape(0, rows, longest), split, np.arange(rows))
        joined = torch.zeros(rows, 2, 384)
        towers: dict[str, Callable[..., Tensor]] = {"text": self._text, "image": self._image}
        for bit, (name, tower) in enumerate(towers.items()):
            present = np.flatnonzero(batch["case"] >> bit & 1 == 0)
            if len(present):
                arrays = {
                    key: torch.from_numpy(array[present])
                    for key, array in batch["inputs"][name].items()
                }
                pooled = tower(torch.from_numpy(batch["case"][present]), **arrays)
                joined[present, bit] = F.rms_norm(pooled, (384,), eps=1e-12)
        hidden = self._norm("head/norm", self._dense("head/hidden", joined.flatten(1)), 1e-5)
        return {"logits": self._dense("head/output", F.gelu(hidden)).numpy()}

    def _text(self, case: Tensor, tokens: Tensor, length: Tensor) -> Tensor:
        """Returns the mean of the text tower's final states."""
        prefix = "backbone/text/embeddings"
        mask = torch.arange(tokens.shape[1]) < length[:, None]
        x = (
            self.weights[f"{prefix}/words"][tokens]
            + self.weights[f"{prefix}/positions"][: tokens.shape[1]]
        )
        x = self._encode("text", self._norm(f"{prefix}/norm", x, EPSILON["text"]), case, mask)
        return (x * mask[..., None]).sum(1) / length[:, None]

    def _image(self, case: Tensor, patches: Tensor) -> Tensor:
        """Returns the final state of the image tower's class token."""
        prefix = "backbone/image/embeddings"
        pixels = ((patches.unflatten(-1, (-1, 3)) / 255 - MEAN) / STD).flatten(2)
        first = self.weights[f"{prefix}/class_token"].expand(len(case), 1, -1)
        x = torch.cat([first, self._dense(f"{prefix}/projection", pixels)], 1)
        x = self._encode("image", x + self.weights[f"{prefix}/positions"], case, None)
        return self._norm("backbone/image/encoder/final_norm", x[:, 0], EPSILON["image"])

    def _encode(self, tower: str, x: Tensor, case: Tensor, mask: Tensor | None) -> Tensor:
        """Runs a tower's layers, the last ones with prompts in front of the keys and values."""
        prompts = PROMPT_SCALE * self.weights[f"prompts/{tower}"][case]
        first_prompted = DEPTH[tower] - prompts.shape[1]
        epsilon = EPSILON[tower]
        pre_norm = tower == "image"
        for number in range(DEPTH[tower]):
            layer = f"backbone/{tower}/encoder/layer_{number}"
            source = self._norm(f"{layer}/attention_norm", x, epsilon) if pre_norm else x
            q, k, v = (self._dense(f"{layer}/{name}", source) for name in ("query", "key", "value"))
            if number >= first_prompted:
                keys, values = prompts[:, number - first_prompted].chunk(2, 1)
                k = torch.cat([keys, k], 1)
                v = torch.cat([values, v], 1)
            key_mask = None
            if mask is not None:
                key_mask = F.pad(mask, (k.shape[1] - q.shape[1], 0), value=True)[:, None, None]
            q, k, v = (part.unflatten(-1, (HEADS[tower], -1)).transpose(1, 2) for part in (q, k, v))
            attended = F.scaled_dot_product_attention(q, k, v, key_mask).transpose(1, 2).flatten(2)
            x = x + self._dense(f"{layer}/output", attended)
            x = x if pre_norm else self._norm(f"{layer}/attention_norm", x, epsilon)
            source = self._norm(f"{layer}/mlp_norm", x, epsilon) if pre_norm else x
            x = x + self._dense(f"{layer}/mlp_out", F.gelu(self._dense(f"{layer}/mlp_in", source)))
            x = x if pre_norm else self._norm(f"{layer}/mlp_norm", x, epsilon)
        return x

    def _dense(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"])

    def _norm(self, name: str, x: Tensor, epsilon: float) -> Tensor:
        scale = self.weights[f"{name}/scale"]
        bias = self.weights[f"{name}/bias"]
        return F.layer_norm(x, scale.shape, scale, bias, epsilon)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    model = TorchPredictor(Export(RunFolder(sys.argv[1])))
    server.Server(model, protocol.Limits()).serve_on(server.listen("127.0.0.1", 0))
