"""Lets every stand-in host write to the tests' compilation cache. Python runs this as it starts.

JAX lets only process 0 write. On CPUs each process has keys of its own, so all may.
"""

import types

from jax._src import compiler

compiler.distributed = types.SimpleNamespace(
    global_state=types.SimpleNamespace(process_id=0, client=None)
)
