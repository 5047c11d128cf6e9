"""Holds the Python calls that the benchmark makes, each in a process of its own.

python -m benchmarks.commands.in_python FUNCTION ARGUMENT...

Each imports what it uses, so that none is charged for another's imports.
"""

import pathlib
import statistics
import sys
import time

RECIPE = "recipes/fast"
ONNX_PEER = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"  # The recipe's text encoder.


def write_dataset(name: str, folder: str, scale: str) -> None:
    """Writes one of the benchmark's own datasets."""
    from benchmarks.commands import datasets

    datasets.write(name, pathlib.Path(folder), float(scale))


def download_encoders(inputs: str) -> None:
    """Reads the encoders for these inputs once, so that no download or slow disk is timed."""
    from mmprompt_jax.config import load_config, to_settings
    from mmprompt_jax.engine.resources import Resources

    pretrained = Resources().pretrained(to_settings(load_config(RECIPE, {"data.inputs": inputs})))
    print(pretrained.fingerprint)


def download_onnx_peer() -> None:
    """Prints the path of the graph that plain ONNX Runtime is to run."""
    import huggingface_hub

    print(huggingface_hub.hf_hub_download(*ONNX_PEER))


def estimator(folder: str, inputs: str) -> None:
    """Fits `Classifier` on the training rows, and prints its test accuracy."""
    import pandas

    from mmprompt_jax import Classifier

    train, test = (pandas.read_csv(f"{folder}/{split}.csv") for split in ("train", "test"))
    classifier = Classifier(settings={"data.inputs": inputs}, folder=folder, verbose=False)
    classifier.fit(train.drop(columns="label"), train["label"])
    print(f"accuracy {classifier.score(test.drop(columns='label'), test['label']):.4f}")


def boosting(folder: str) -> None:
    """Fits scikit-learn's histogram boosting on a table of numbers, and prints its accuracy."""
    import pandas
    from sklearn.ensemble import HistGradientBoostingClassifier

    train, test = (pandas.read_csv(f"{folder}/{split}.csv") for split in ("train", "test"))
    classifier = HistGradientBoostingClassifier(random_state=0)
    classifier.fit(train.drop(columns="label"), train["label"])
    print(f"accuracy {classifier.score(test.drop(columns='label'), test['label']):.4f}")


def arithmetic(run: str, table: str) -> None:
    """Prints the seconds that a loaded and compiled run takes for a table's decoded rows."""
    import mmprompt_jax
    from data_pipelines import reading

    model = mmprompt_jax.load(run)
    data = model.description.data
    opened = reading.open_inputs(table, data, model.description.features)
    rows = [row for _, row in reading.read_inputs(opened, data, model.preprocessor)]
    model.predict_rows(rows)
    started = time.perf_counter()
    model.predict_rows(rows)
    print(time.perf_counter() - started)


def onnx_runtime_latency(graph: str, tokenizer: str, *texts: str) -> None:
    """Prints the median milliseconds that plain ONNX Runtime takes to encode one of the texts."""
    from benchmarks.onnx_peer import TextEncoder

    encoder = TextEncoder(graph, tokenizer)
    seconds = []
    for text in texts:
        started = time.perf_counter()
        encoder.encode(text)
        seconds.append(time.perf_counter() - started)
    print(1000 * statistics.median(seconds))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
