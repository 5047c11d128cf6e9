"""Starting JAX, and what several hosts must do together."""

import functools
import glob
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, Bool

from data_pipelines.errors import UserError
from data_pipelines.settings import cache_root
from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.runtime import mesh as meshes

HEARTBEAT_SECONDS = 30  # After this long without a sign of a host, the others stop.
_MESSAGE_BYTES = 8192


def start(runtime: RuntimeSettings) -> None:
    """Joins the other hosts, if there are any. Call it before anything touches a device."""
    use_compilation_cache(runtime)
    coordinator = os.environ.get("MMPROMPT_COORDINATOR") or ("auto" if in_cluster() else "")
    if not coordinator or jax.distributed.is_initialized():
        return
    # The training loop handles SIGTERM itself, in the same way on one host as on many.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    else:
        _join(coordinator)
    if not is_leader():
        for package in ("mmprompt_jax", "data_pipelines"):
            logging.getLogger(package).setLevel(logging.ERROR)


def _join(coordinator: str) -> None:
    try:
        count, number = (int(os.environ[f"MMPROMPT_PROCESS_{name}"]) for name in ("COUNT", "ID"))
    except (KeyError, ValueError):
        raise UserError(
            "MMPROMPT_COORDINATOR needs MMPROMPT_PROCESS_COUNT and MMPROMPT_PROCESS_ID as numbers."
        ) from None
    jax.distributed.initialize(
        coordinator,
        count,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def in_cluster() -> bool:
    """Looks only at this machine, so that a run on a single one contacts nothing."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return True
    if os.environ.get("JAX_PLATFORMS", "") not in ("", "tpu", "tpu,cpu"):
        return False
    if "TPU_WORKER_HOSTNAMES" in os.environ:
        return "," in os.environ["TPU_WORKER_HOSTNAMES"]
    return any(map(_is_tpu_chip, glob.glob("/sys/bus/pci/devices/*")))


def _is_tpu_chip(folder: str) -> bool:
    """Google's PCI devices also include its network and disk adapters, told apart by class."""
    with open(f"{folder}/vendor") as vendor, open(f"{folder}/class") as kind:
        return vendor.read().strip() == "0x1ae0" and kind.read()[:4] in ("0xff", "0x12")


def use_compilation_cache(runtime: RuntimeSettings) -> None:
    if runtime.compilation_cache and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", os.path.join(cache_root(), "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_enable_compilation_cache", runtime.compilation_cache)


def is_leader() -> bool:
    """Only the leader writes logs and results."""
    return jax.process_index() == 0


def on_leader(work: Callable[[], object]) -> None:
    """Runs `work` on the leader while the others wait. Its failure is raised on every host."""
    if jax.process_count() == 1:
        work()
        return
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(work if is_leader() else lambda: None)
        # Polled, since one long wait inside a collective would time out.
        pause = 0.01
        while not multihost_utils.broadcast_one_to_all(np.array(task.done())):
            time.sleep(pause)
            pause = min(2 * pause, 1)
    failure = task.exception()
    text = (str(failure) or repr(failure) if failure else "").encode()[:_MESSAGE_BYTES]
    sent = multihost_utils.broadcast_one_to_all(np.frombuffer(text.ljust(_MESSAGE_BYTES), np.uint8))
    if failure:
        raise failure
    if message := sent.astype(np.uint8).tobytes().decode(errors="replace").strip():
        raise UserError(message)


class Poll:
    """Tells every host, at the same step, whether any host has raised each of some flags."""

    def __init__(self, mesh: jax.sharding.Mesh):
        self._mesh = mesh
        self._earlier: Array | None = None

    def __call__(self, *flags: bool) -> list[bool]:
        if jax.process_count() == 1:
            return list(flags)
        local = np.tile(flags, (len(self._mesh.local_devices), 1))
        # The answer is that of the call before, so that no host has to wait for its devices.
        answer, self._earlier = (
            self._earlier,
            _any(meshes.place_rows(local, self._mesh), self._mesh),
        )
        return [False] * len(flags) if answer is None else np.asarray(answer).tolist()


@functools.partial(jax.jit, static_argnums=1)
def _any(flags: Bool[Array, "devices flags"], mesh: jax.sharding.Mesh) -> Bool[Array, "flags"]:
    return meshes.replicate(flags.any(0), mesh)
