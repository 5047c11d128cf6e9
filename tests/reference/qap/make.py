"""Writes masked_logits.json and features.pth. Needs torch: python -m tests.reference.qap.make"""

import json
import pathlib
import tempfile

import torch
import transformers

from tests import tiny_language

TEXT = "Question: What is the cat? Answer: [MASK]."


def main():
    tokenizer = tiny_language.tokenizer()
    tokens = tokenizer.encode(TEXT).ids
    expected = {"transformers": transformers.__version__, "tokens": tokens}
    for family in ("bert", "roberta"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny_language.write_bert(pathlib.Path(scratch) / "model", family)
            model = transformers.AutoModelForMaskedLM.from_pretrained(folder, type_vocab_size=1)
            # The tiny vocabulary has [CLS] where RoBERTa's has its padding.
            positions = torch.arange(len(tokens)) + (2 if family == "roberta" else 0)
            logits = model(torch.tensor([tokens]), position_ids=positions[None]).logits[0]
        answers = [tokenizer.token_to_id(colour) for colour in tiny_language.COLOURS]
        expected[family] = logits[tokens.index(tokenizer.token_to_id("[MASK]")), answers].tolist()
    (tiny_language.REFERENCE / "masked_logits.json").write_text(json.dumps(expected) + "\n")
    features = {"v1": torch.arange(1, 13).reshape(4, 3).half(), 7: torch.arange(1, 4).bfloat16()}
    torch.save(features, tiny_language.REFERENCE / "features.pth")


if __name__ == "__main__":
    main()
