"""The short script that a capable user would write instead of running `recipes/fast`.

python benchmarks/plain_script.py FOLDER

FOLDER holds train.csv, val.csv and test.csv, with the columns `image`, `text` and `label`. The
script has the recipe's encoders, image size and text length. It sorts the texts by length to save
padding, and chooses its logistic regression's penalty on validation. It needs torch, and imports
nothing of this project.
"""

import csv
import sys

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "facebook/dinov2-small"
BATCH_SIZE = 32


def read(folder: str) -> dict[str, np.ndarray]:
    """Returns the columns of all three files, and a column with each row's split."""
    rows = []
    for split in ("train", "val", "test"):
        with open(f"{folder}/{split}.csv", newline="", encoding="utf-8") as file:
            rows += [row | {"split": split} for row in csv.DictReader(file)]
    return {name: np.array([row[name] for row in rows], object) for name in rows[0]}


@torch.inference_mode()
def embed_texts(texts: list[str]) -> Float[np.ndarray, "N D"]:
    """Returns the mean of MiniLM's tokens for each text."""
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    model = AutoModel.from_pretrained(TEXT_MODEL)
    order = np.argsort([len(text) for text in texts])
    vectors = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for start in range(0, len(texts), BATCH_SIZE):
        rows = order[start : start + BATCH_SIZE]
        batch = [texts[row] for row in rows]
        inputs = tokenizer(
            batch, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        mask = inputs["attention_mask"][..., None]
        vectors[rows] = ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()
    return vectors


def pixels_of(image: Image.Image) -> Float[torch.Tensor, "3 112 112"]:
    """Returns an image as DINOv2 takes it: resized, and normalised as ImageNet's were."""
    resized = image.convert("RGB").resize((112, 112), Image.Resampling.BICUBIC)
    normalized = (np.asarray(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(normalized, dtype=torch.float32).permute(2, 0, 1)


@torch.inference_mode()
def embed_images(paths: list[str]) -> Float[np.ndarray, "N D"]:
    """Returns DINOv2's class token for each image."""
    model = AutoModel.from_pretrained(IMAGE_MODEL)
    vectors = []
    for start in range(0, len(paths), BATCH_SIZE):
        batch = [pixels_of(Image.open(path)) for path in paths[start : start + BATCH_SIZE]]
        vectors.append(model(torch.stack(batch)).pooler_output.numpy())
    return np.vstack(vectors)


def fit(vectors: Float[np.ndarray, "N D"], table: dict[str, np.ndarray]) -> Pipeline:
    """Returns the logistic regression whose penalty gives the best validation accuracy."""
    train = table["split"] == "train"
    val = table["split"] == "val"
    models = []
    for strength in (0.01, 0.1, 1):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=1000))
        models.append(model.fit(vectors[train], table["label"][train]))
    return max(models, key=lambda model: model.score(vectors[val], table["label"][val]))


def main(folder: str) -> None:
    """Encodes all rows, fits on the training rows, and prints the test accuracy."""
    table = read(folder)
    paths = [f"{folder}/{name}" for name in table["image"]]
    vectors = np.hstack([embed_texts(list(table["text"])), embed_images(paths)])
    test = table["split"] == "test"
    accuracy = fit(vectors, table).score(vectors[test], table["label"][test])
    print(f"accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main(sys.argv[1])
