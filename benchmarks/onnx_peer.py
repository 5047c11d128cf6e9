"""Encodes texts with plain ONNX Runtime and its default settings, as a peer for `serve`.

It takes a text encoder that transformers' tools have converted, such as `onnx/model.onnx` or
`onnx/model_quantized.onnx` of Xenova/all-MiniLM-L6-v2. It has no head and no HTTP, so it does less
than we do. As a program it encodes one text: `python -m benchmarks.onnx_peer GRAPH TOKENIZER TEXT`.
"""

import os
import sys

import numpy as np
import tokenizers
from jaxtyping import Float

MAX_TOKENS = 256  # As in `recipes/fast`.


class TextEncoder:
    """Tokenizes one text, runs a converted encoder on it, and averages the final states."""

    def __init__(self, graph: str, tokenizer: str):
        """Opens the graph and the tokenizer in these files."""
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read on import.
        import onnxruntime

        self._session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self._tokenizer = tokenizers.Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)

    def encode(self, text: str) -> Float[np.ndarray, "width"]:
        """Returns the text's vector."""
        tokens = np.array([self._tokenizer.encode(text).ids], np.int64)
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        }
        states, *_ = self._session.run(None, inputs)
        return states[0].mean(axis=0)


if __name__ == "__main__":
    print(TextEncoder(sys.argv[1], sys.argv[2]).encode(sys.argv[3]))
