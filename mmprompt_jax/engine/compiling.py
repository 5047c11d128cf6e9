"""Compiles the functions that run a model: with its engine's options, and ahead of their use."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from data_pipelines import progress
from mmprompt_jax.engine.hardware import Hardware


class CompilationTarget(Protocol):
    """Describes what compiling needs to know of an `Engine`."""

    @property
    def compiler_options(self) -> tuple[tuple[str, Any], ...]:
        """XLA's options, as pairs of a name and a value."""

    @property
    def accelerated(self) -> bool:
        """Whether programs run on a GPU or a TPU."""


class Jitted:
    """Compiles a function as `jax.jit` does, with the options of its argument `engine`.

    The options depend on the device, so a decorator cannot give them: importing must not touch one.

    Args:
        function: A function with an argument called `engine`, which is always static.
        static: The names of its other static arguments.
        donated: The names of the arguments whose memory its results may take over.
    """

    def __init__(self, function: Callable, static: Sequence[str], donated: Sequence[str]):
        """Takes the names of the function's static arguments, and of those it may overwrite."""
        self._signature = inspect.signature(function)
        self._donated = donated

        @functools.cache
        def jit_with(options: tuple[tuple[str, Any], ...]) -> Any:
            return jax.jit(
                function,
                static_argnames=("engine", *static),
                donate_argnames=donated,
                compiler_options=dict(options),
            )

        self._jit_with = jit_with

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._jitted_for(arguments, named)(*arguments, **named)

    def trace(self, *arguments: Any, **named: Any) -> jax.stages.Traced:
        return self._jitted_for(arguments, named).trace(*arguments, **named)

    def lower(self, *arguments: Any, **named: Any) -> jax.stages.Lowered:
        return self.trace(*arguments, **named).lower()

    def try_out(self, *arguments: Any) -> None:
        """Runs the function to its end on copies of the donated arguments, and drops the result."""
        bound = self._signature.bind(*arguments)
        for name in self._donated:
            bound.arguments[name] = jax.tree.map(jnp.copy, bound.arguments[name])
        jax.block_until_ready(self(*bound.args))

    def _jitted_for(self, arguments: tuple, named: dict[str, Any]) -> Any:
        """Returns the `jax.jit` function that has the options of this call's engine."""
        engine = self._signature.bind(*arguments, **named).arguments["engine"]
        return self._jit_with(engine.compiler_options)


Call = tuple[Jitted, tuple]  # A function, and the arguments to call it with.


def jit(static: Sequence[str] = (), donated: Sequence[str] = ()) -> Callable[[Callable], Jitted]:
    """Returns a decorator that makes a function `Jitted`."""
    return functools.partial(Jitted, static=static, donated=donated)


def jit_briefly(static: Sequence[str] = ()) -> Callable[[Callable], Callable]:
    """Returns a decorator like `jax.jit` that does not optimise on a CPU.

    It is for a small program that seldom runs, where optimising would take longer than it saves.
    """

    def decorate(function: Callable) -> Callable:
        @functools.cache  # Made on the first call, since importing must not touch a device.
        def jitted() -> Callable:
            options = {}
            if jax.default_backend() == "cpu":
                usual = Hardware.of_device(jax.local_devices()[0]).compiler_options
                options = dict(usual, xla_backend_optimization_level=0)
            return jax.jit(function, static_argnames=static, compiler_options=options)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return jitted()(*arguments)

        return call

    return decorate


def warm_up(engine: CompilationTarget, calls: Sequence[Call]) -> None:
    """Compiles calls side by side, and on an accelerator runs each once. Changes no argument.

    Call it before a loader starts: cuDNN's first use of a shape has crashed while one was running.
    """
    tracing_lock = threading.Lock()

    def compile_one(function: Jitted, arguments: tuple) -> None:
        # Python traces on one core anyway, and by taking turns the first call can start compiling.
        with tracing_lock:
            lowered = function.lower(*arguments)
        lowered.compile()

    with futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        tasks = [pool.submit(compile_one, *call) for call in calls]
        with progress.Bar("Compiling", total=len(tasks), unit="programs") as bar:
            for _ in futures.as_completed(tasks):
                bar.update()
    for task, (function, arguments) in zip(tasks, calls, strict=True):
        task.result()
        if engine.accelerated:  # One at a time, so that all hosts keep the same order.
            function.try_out(*arguments)
