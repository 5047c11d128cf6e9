"""Loads a run's prompts with Orbax alone: python examples/load_with_orbax.py WORKDIR

With the paper's settings they are the parameter `prompts/joint`, whose axes are:

    case    0 complete, 1 missing text, 2 missing image
    layer   the prompted layers in order, from `prompt.first_layer` (by default 0 to 5)
    length  the prompt's tokens (16). At attention level, the first half goes in front of the keys
            and the second half in front of the values.
    width   the backbone's width (768)

With a tower for each input there is one such array for each tower, in place of `joint`, and the
prompts are `prompt.scale` times what is stored. With other inputs, bit m of a case's number is set
where entry m of "modalities" in config.json is absent.
"""

import pathlib
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

CASES = ("complete", "missing_text", "missing_image")


def best_step(workdir: pathlib.Path) -> int | None:
    """Returns the step that results.json calls `best_step`, also while the run is unfinished.

    A run that was finished before version 0.3.0 gives None, and has it only in results.json.
    """
    options = ocp.CheckpointManagerOptions(
        best_fn=lambda metrics: metrics["best_so_far"], read_only=True
    )
    with ocp.CheckpointManager(workdir.absolute() / "checkpoints", options=options) as manager:
        return manager.best_step()


def load_params(workdir: pathlib.Path, step: int) -> dict:
    """Returns all that was trained, as NumPy arrays. The frozen backbone is not stored."""
    path = workdir.absolute() / "checkpoints" / str(step) / "params"
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = checkpointer.metadata(path).item_metadata.tree
        # By default Orbax would look for the devices that the run was trained on.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored)
        return checkpointer.restore(path, restore_args=as_numpy)


def load_prompts(workdir: pathlib.Path) -> dict[str, np.ndarray]:
    """Returns the best checkpoint's prompts [layer, length, width] for each case."""
    step = best_step(workdir)
    if step is None:
        raise SystemExit(f"Orbax knows no best step in {workdir}. See its results.json.")
    prompts = load_params(workdir, step)["prompts"]["joint"]
    return dict(zip(CASES, prompts, strict=True))


if __name__ == "__main__":
    for case, prompts in load_prompts(pathlib.Path(sys.argv[1])).items():
        print(f"{case}: {prompts.shape}, norm {np.linalg.norm(prompts):.2f}")
