"""The HTTP server: its routes, and the way of a request from its body to its answer."""

import asyncio
import contextlib
import logging
import pathlib
import socket
import threading
from collections.abc import AsyncIterator
from concurrent import futures

import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse
from starlette.routing import Route

from mmprompt_jax.prediction import openapi, protocol
from mmprompt_jax.prediction.answers import Answer
from mmprompt_jax.prediction.batcher import Batcher
from mmprompt_jax.prediction.memory_budget import (
    NEGLIGIBLE_BYTES,
    Abandoned,
    MemoryBudget,
    RequestMemory,
)
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.prediction.protocol import Limits, Refusal

logger = logging.getLogger(__name__)

# glibc gives blocks of over 32 MB straight back to the system. Pillow's usual 16 MB would stay with
# each thread that had once decoded a large image.
_PILLOW_BLOCK_BYTES = 2**26
_PAGE_FILES = {path.name: path for path in pathlib.Path(__file__).with_name("page").iterdir()}
_PAGE_HEADERS = {
    # The page may load nothing from elsewhere, and talk only to this server.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; media-src data:"
    ),
    "Cache-Control": "no-cache",  # Otherwise a browser could mix the files of two releases.
}


def make_app(predictor: Predictor, limits: Limits, ready: threading.Event) -> Starlette:
    """Returns the application, which refuses to predict until `ready` is set."""
    # Each has a thread for the model, so that a small request waits for no large one's pass.
    small_batcher = Batcher(predictor)
    large_batcher = Batcher(predictor)
    budget = MemoryBudget(limits.memory_bytes)
    request_reader = protocol.RequestReader(predictor, limits)
    api_document = openapi.document(predictor, limits)
    active_requests = 0
    # One for each request, so that one that decodes or waits for memory holds up no other.
    threads = futures.ThreadPoolExecutor(limits.requests)

    @contextlib.asynccontextmanager
    async def run_batchers(_: Starlette) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(batcher.run()) for batcher in (small_batcher, large_batcher)]
        yield
        for task in tasks:
            task.cancel()

    async def answer_request(request: Request, memory: RequestMemory) -> list[Answer]:
        """Reads a request and predicts its rows, chunk by chunk, unless its client leaves."""
        body = await _read_body(request, limits, memory, threads)
        chunks = request_reader.chunks(body, memory)
        watcher = asyncio.create_task(_abandon_on_disconnect(request, memory))
        answers: list[Answer] = []
        try:
            while True:
                chunk = await asyncio.wrap_future(threads.submit(next, chunks))
                batcher = small_batcher if chunk.is_small else large_batcher
                answers += await batcher.answer(chunk, memory.abandoned)
                chunk.rows.clear()  # The budget no longer counts them once the next is begun.
                if chunk.is_last:
                    return answers
        except Abandoned:
            raise Refusal(408, "The client has left.") from None
        finally:
            watcher.cancel()

    async def describe_api(_: Request) -> JSONResponse:
        return JSONResponse(api_document)

    async def health(_: Request) -> JSONResponse:
        if ready.is_set():
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "starting"}, 503)

    async def predict(request: Request) -> JSONResponse:
        nonlocal active_requests
        if not ready.is_set():
            raise Refusal(503, "The model is still being compiled.")
        if active_requests >= limits.requests:
            cause = f"The server is busy with {active_requests} requests, which is its limit."
            raise Refusal(503, cause)
        active_requests += 1
        memory = RequestMemory(budget, limits.pixels)
        try:
            return JSONResponse({"predictions": await answer_request(request, memory)})
        finally:
            memory.release()
            active_requests -= 1

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", health),
        Route("/openapi.json", describe_api),
        Route("/", _send_page_file),
        Route("/page/{name}", _send_page_file),
    ]
    # Starlette lets a handler of `Exception` answer, and then raises it for the server to log.
    handlers = dict.fromkeys([Refusal, HTTPException, Exception], _send_error)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=run_batchers)


async def _send_page_file(request: Request) -> FileResponse:
    """Answers with the page, or with the one of its files that the path names."""
    name = request.path_params.get("name", "index.html")
    if name not in _PAGE_FILES:
        raise Refusal(404, "The page has no such file.")
    return FileResponse(_PAGE_FILES[name], headers=_PAGE_HEADERS)


async def _send_error(_: Request, error: Exception) -> JSONResponse:
    """Answers in JSON to a refusal, to an unknown path or method, and to a failure of ours."""
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    if not isinstance(error, Refusal):
        error = Refusal(500, "The server failed. Its log says why.")
    headers = {"Retry-After": "1"} if error.status == 503 else {}
    return JSONResponse(error.body, error.status, headers)


async def _abandon_on_disconnect(request: Request, memory: RequestMemory) -> None:
    """Waits until the client of a request whose body has been read leaves, and stops its work."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    memory.abandon()


async def _read_body(
    request: Request, limits: Limits, memory: RequestMemory, threads: futures.Executor
) -> bytearray:
    """Returns a request's body, and refuses it as soon as it proves too large or too slow.

    Past its beginning, it is left with the client until there is memory for it.
    """

    def check_size(size: int) -> None:
        if size > limits.body_bytes:
            raise Refusal(413, f"The body is over the limit of {limits.body_bytes:,} bytes.")

    stated_size = int(request.headers.get("content-length", 0))
    check_size(stated_size)
    loop = asyncio.get_running_loop()
    body = bytearray()
    try:
        async with asyncio.timeout(limits.body_seconds) as timeout:
            async for piece in request.stream():
                body += piece
                check_size(len(body))  # A chunked body states no length.
                if len(body) > NEGLIGIBLE_BYTES and not memory.body.size:
                    timeout.reschedule(None)  # This wait is not the client's fault.
                    size = max(stated_size or limits.body_bytes, len(body))
                    await loop.run_in_executor(threads, memory.body.grow_to, size)
                    timeout.reschedule(loop.time() + limits.body_seconds)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {limits.body_seconds:g} s.") from None
    return body


def listen(host: str, port: int) -> socket.socket:
    """Returns a socket that listens at an IPv4 or IPv6 address. Port 0 takes any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    # Otherwise the second part of each answer waits 40 ms for the first one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Serves one model, and compiles it in the background while it starts."""

    def __init__(self, predictor: Predictor, limits: Limits):
        self._predictor = predictor
        self.ready = threading.Event()
        app = make_app(predictor, limits, self.ready)
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))

    def serve_on(self, listener: socket.socket) -> None:
        """Serves until it is stopped: `/health` at once, and `/predict` once all is compiled.

        If compiling fails, it stops the server and raises that error.
        """
        host, port = listener.getsockname()[:2]
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        failures = []
        Image.core.set_block_size(_PILLOW_BLOCK_BYTES)

        def warm_up() -> None:
            try:
                self._predictor.warm_up()
            except Exception as error:
                failures.append(error)
                self.should_exit = True
            else:
                self.ready.set()
                logger.info("Ready at %s", address)

        logger.info("Listening at %s, and preparing the model.", address)
        threading.Thread(target=warm_up, daemon=True).start()
        self.run([listener])
        if failures:
            raise failures[0]
