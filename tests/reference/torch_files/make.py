"""Writes the files beside it with torch itself: `python tests/reference/torch_files/make.py`."""

import pathlib
import sys
import types

import numpy as np
import torch


def stand_in(module, name, base, **members):
    """Makes a class that pickles under the name of one from Lightning or sacred."""
    parts = module.split(".")
    for end in range(1, len(parts) + 1):
        parent = ".".join(parts[:end])
        sys.modules.setdefault(parent, types.ModuleType(parent))
    made = type(name, (base,), {"__module__": module, **members})
    setattr(sys.modules[module], name, made)
    return made


def main():
    sacred = "sacred.config.custom_containers"
    read_only_dict = stand_in(
        sacred, "ReadOnlyDict", dict, __reduce__=lambda self: (type(self), (dict(self),))
    )
    read_only_list = stand_in(
        sacred, "ReadOnlyList", list, __reduce__=lambda self: (type(self), (list(self),))
    )
    attribute_dict = stand_in("pytorch_lightning.utilities.parsing", "AttributeDict", dict)
    callback = stand_in("pytorch_lightning.callbacks.model_checkpoint", "ModelCheckpoint", object)

    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, betas=(0.5, 0.5))
    model(torch.tensor([4.0, 6.0])).backward()
    optimizer.step()

    grid = torch.arange(24.0).reshape(4, 6)
    names = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "bfloat16",
        "float16",
        "float32",
        "float64",
    ]
    content = {
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {callback: {"best_model_score": torch.tensor(0.5)}},
        "hyper_parameters": attribute_dict(
            config=read_only_dict(datasets=read_only_list(["coco", "vg"]), rate=np.float64(0.7))
        ),
        "views": {
            "whole": grid,
            "transposed": grid.T,
            "strided": grid[1:, 1::2],
            "expanded": grid[2].expand(3, 6),
            "empty": grid[:0],
            "parameter": torch.nn.Parameter(grid[3]),
        },
        "dtypes": {name: torch.tensor([0, 1, 100]).to(getattr(torch, name)) for name in names},
    }
    folder = pathlib.Path(__file__).parent
    for name, zipped in [("zip", True), ("legacy", False)]:
        torch.save(content, folder / f"{name}.ckpt", _use_new_zipfile_serialization=zipped)


if __name__ == "__main__":
    main()
