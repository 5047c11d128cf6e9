"""Limits the memory of all a server's requests together. They wait their turn if it is used up.

A request needs memory for three things: its body, the content parsed from that, and decoding one
row. Each has a pool of its own, and requests draw on the pools in that order, so no two requests
can wait for each other.
"""

import threading

from data_pipelines.formats import allowance
from mmprompt_jax.runtime import allocator

# The number of requests is limited, so claims as small as this need not wait for anything.
NEGLIGIBLE_BYTES = 2**20
# A claim leaves room for others that are so many times smaller, and lets them pass while it waits.
_SMALLER_BY = 4
# After a claim this large, what was freed is returned to the system, which takes a moment.
_RETURNED_BYTES = 2**27
# Video decoders keep many frames, so a frame may have this many times fewer pixels than an image.
_IMAGE_TO_FRAME_PIXELS = 7


class TooLarge(allowance.Stopped):
    """Says that a file is over a limit for serving, in a clause about the row that has it."""


class Abandoned(allowance.Stopped):
    """Says that the client has left, so that nobody wants the result."""


class Pool:
    """Shares a number of bytes among threads, each of which waits until its claim can be granted.

    Claims of similar size are granted in the order of their arrival. A claim is granted only if a
    part of its size stays free beyond it, so a much smaller claim need not wait for large ones.
    """

    def __init__(self, capacity: int):
        self.capacity = capacity
        self.largest_claim = capacity * _SMALLER_BY // (_SMALLER_BY + 1)
        self.used = 0
        self.waiting: dict[object, int] = {}  # Each waiting claim's size, in the order of arrival.
        self._changed = threading.Condition()

    def acquire(self, size: int, abandoned: threading.Event) -> None:
        """Waits until `size` bytes can be taken. Raises `Abandoned` if that event comes first."""
        ticket = object()
        with self._changed:
            self.waiting[ticket] = size
            self._changed.wait_for(lambda: abandoned.is_set() or self._can_grant(ticket))
            del self.waiting[ticket]
            self._changed.notify_all()
            if abandoned.is_set():
                raise Abandoned
            self.used += size

    def release(self, size: int) -> None:
        """Returns `size` bytes to the pool, and wakes the threads that are waiting for some."""
        with self._changed:
            self.used -= size
            self._changed.notify_all()

    def _can_grant(self, ticket: object) -> bool:
        """Returns whether a waiting claim fits, and no earlier one has the right to go first."""
        size = self.waiting[ticket]
        for earlier_ticket, earlier_size in self.waiting.items():
            if earlier_ticket is ticket:
                break
            if earlier_size < size * _SMALLER_BY:
                return False
        return self.used + size + size // _SMALLER_BY <= self.capacity


class Claim:
    """Tracks how many bytes one request has taken from one pool."""

    def __init__(self, pool: Pool, abandoned: threading.Event):
        self.pool = pool
        self.size = 0
        self._abandoned = abandoned

    def grow_to(self, size: int) -> None:
        """Waits until the claim has `size` bytes, or the most that its pool grants to one claim."""
        size = min(size, self.pool.largest_claim)
        if size > max(self.size, NEGLIGIBLE_BYTES):
            self.shrink_to(0)  # Claims that waited while they held bytes could block each other.
            self.pool.acquire(size, self._abandoned)
            self.size = size

    def resize_to(self, size: int) -> None:
        """Shrinks the claim to `size` bytes, or waits until it can grow to them."""
        self.shrink_to(size)
        self.grow_to(size)

    def shrink_to(self, size: int) -> None:
        """Returns to the pool whatever the claim has beyond `size` bytes."""
        if size < self.size:
            if self.size - size >= _RETURNED_BYTES:
                allocator.return_freed_memory()
            self.pool.release(self.size - size)
            self.size = size


class MemoryBudget:
    """Divides a server's memory into pools for requests' bodies, parsed content and decoding."""

    def __init__(self, total_bytes: int):
        self.bodies = Pool(total_bytes * 8 // 100)
        self.contents = Pool(total_bytes * 25 // 100)
        self.decoding = Pool(total_bytes * 67 // 100)


class RequestMemory(allowance.Allowance):
    """Holds one request's claims on the budget, and keeps its files within the server's limits."""

    def __init__(self, budget: MemoryBudget, max_pixels: int):
        self.abandoned = threading.Event()
        self.body = Claim(budget.bodies, self.abandoned)
        self.content = Claim(budget.contents, self.abandoned)
        self.decoding = Claim(budget.decoding, self.abandoned)
        self._max_pixels = max_pixels
        frame_pixels = max_pixels // _IMAGE_TO_FRAME_PIXELS
        self.max_frame_pixels = min(frame_pixels, allowance.Allowance.max_frame_pixels)

    def check_image(self, pixels: int) -> None:
        """Raises `TooLarge` if an image has more pixels than the server takes."""
        if pixels > self._max_pixels:
            limit = f"{self._max_pixels / 10**6:g} megapixels (--max-megapixels)"
            raise TooLarge(f"its image has more than this server's limit of {limit}")

    def reserve(self, size: int = 0) -> None:
        """Waits until decoding the current row may take `size` bytes.

        Raises:
            TooLarge: If that is more than the server ever allows a row.
            Abandoned: If the client has left.
        """
        if self.abandoned.is_set():
            raise Abandoned
        limit = self.decoding.pool.largest_claim
        if size > limit:
            raise TooLarge(
                f"decoding it needs {size // 10**6:,} MB, and this server allows a row "
                f"{limit // 10**6:,} MB (see --max-memory-mb)"
            )
        self.decoding.grow_to(size)

    def abandon(self) -> None:
        """Makes the request's work end at its next `reserve`, or at once if it is waiting."""
        self.abandoned.set()
        for claim in self.body, self.content, self.decoding:
            claim.pool.release(0)  # This only wakes the waiting threads.

    def release(self) -> None:
        """Gives everything back. Call it only when no thread is working for the request."""
        for claim in self.body, self.content, self.decoding:
            claim.shrink_to(0)
