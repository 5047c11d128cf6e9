"""The queue in which a server's requests share forward passes."""

import asyncio
import threading
from concurrent import futures
from typing import NamedTuple

from mmprompt_jax.prediction.answers import Answer, Options, answer_rows
from mmprompt_jax.prediction.memory_budget import Abandoned
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.prediction.protocol import Chunk

BATCH_ROWS = 64  # Waiting requests are joined until the model has so many rows to run.


class _Job(NamedTuple):
    """Holds some of one request's rows, and the future that will get their answers."""

    chunk: Chunk
    result: asyncio.Future[list[Answer]]
    abandoned: threading.Event


class Batcher:
    """Runs the examples of concurrent requests through the model together.

    It never waits for a batch to fill: what arrives during one forward pass makes up the next.
    Requests that differ in their options have separate passes.
    """

    def __init__(self, predictor: Predictor):
        self._predictor = predictor
        self._model_thread = futures.ThreadPoolExecutor(1)
        self._waiting: asyncio.Queue[_Job] = asyncio.Queue()

    async def answer(self, chunk: Chunk, abandoned: threading.Event) -> list[Answer]:
        """Queues a chunk's rows, and returns their answers once they have been predicted.

        Raises:
            Abandoned: If that event is set before their turn comes.
        """
        job = _Job(chunk, asyncio.get_running_loop().create_future(), abandoned)
        self._waiting.put_nowait(job)
        return await job.result

    async def run(self) -> None:
        """Predicts the queued examples in batches, until it is cancelled."""
        while True:
            jobs_by_options: dict[Options, list[_Job]] = {}
            for job in await self._next_batch():
                jobs_by_options.setdefault(job.chunk.options, []).append(job)
            for jobs in jobs_by_options.values():
                await self._predict(jobs)

    async def _next_batch(self) -> list[_Job]:
        """Waits for a job, and returns it with those behind it, but for the abandoned ones."""
        jobs: list[_Job] = []
        while sum(job.chunk.model_rows for job in jobs) < BATCH_ROWS:
            job = await self._waiting.get()
            if not job.abandoned.is_set():
                jobs.append(job)
            elif not job.result.cancelled():
                job.result.set_exception(Abandoned())
            if self._waiting.empty():
                break
        return jobs

    async def _predict(self, jobs: list[_Job]) -> None:
        """Answers jobs with the same options together, and gives each its answers or its error."""
        rows = (row for job in jobs for row in job.chunk.rows)
        options = jobs[0].chunk.options
        try:
            work = self._model_thread.submit(answer_rows, self._predictor, rows, options)
            answers = iter(await asyncio.wrap_future(work))
        except Exception as error:
            if len(jobs) > 1:
                for job in jobs:  # Each is tried alone, so that only the one at fault fails.
                    await self._predict([job])
            elif not jobs[0].result.cancelled():
                jobs[0].result.set_exception(error)
            return
        for job in jobs:
            job_answers = [next(answers) for _ in job.chunk.rows]
            if not job.result.cancelled():
                job.result.set_result(job_answers)
