"""Keeps every test off the network and out of the user's caches."""

import os

import hypothesis

os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    HF_HUB_OFFLINE="1",
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
