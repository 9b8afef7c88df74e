"""Admission control for the server: limits on concurrent requests and on the memory they use.

Large requests get only a share of each resource, so an ordinary frame never queues behind them.
Every request acquires its resources in the same order, which rules out a deadlock.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

MEGABYTE = 2**20
# A request is large if its body, or the peak memory to decode it, exceeds its threshold.
LARGE_BODY_BYTES = 16 * MEGABYTE
LARGE_DECODE_BYTES = 96 * MEGABYTE
_ORDINARY_BODY_BUDGET = 96 * MEGABYTE
_ORDINARY_DECODE_BUDGET = 160 * MEGABYTE


@dataclass(frozen=True)
class Limits:
    """The configurable limits of a server."""

    max_body_bytes: int
    max_decode_bytes: int  # for one image, and for all large images together
    max_requests: int


class ByteBudget:
    """A FIFO semaphore that counts bytes."""

    def __init__(self, capacity: int) -> None:
        self._available = capacity
        self._queue_lock = asyncio.Lock()
        self._released = asyncio.Event()

    def is_available(self, size: int) -> bool:
        """Whether `reserve(size)` would not wait."""
        return size <= self._available and not self._queue_lock.locked()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        """Wait for `size` bytes, which must not exceed the capacity, and hold them."""
        async with self._queue_lock:
            while size > self._available:
                self._released.clear()
                await self._released.wait()
            self._available -= size
        try:
            yield
        finally:
            self._available += size
            self._released.set()


class _Pool:
    """The request slots, memory and threads for one size class of requests."""

    def __init__(self, slot_count: int, body_bytes: int, decode_bytes: int, threads: int) -> None:
        self.slots = asyncio.Semaphore(max(1, slot_count))
        self.body_budget, self.decode_budget = ByteBudget(body_bytes), ByteBudget(decode_bytes)
        self.executor = ThreadPoolExecutor(max(1, threads))


class AdmissionController:
    """The resources that all requests share. Use it from one event loop."""

    def __init__(self, limits: Limits, thread_count: int) -> None:
        self._limits = limits
        self._ordinary = _Pool(
            limits.max_requests, _ORDINARY_BODY_BUDGET, _ORDINARY_DECODE_BUDGET, thread_count
        )
        # Two bodies of the maximum size: one uploads while the other is decoded.
        self._large = _Pool(
            limits.max_requests // 2,
            2 * limits.max_body_bytes,
            limits.max_decode_bytes,
            thread_count - 1,
        )

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[Admission]:
        """Hold one of `max_requests` slots, or raise status 503."""
        async with AsyncExitStack() as stack:
            await _acquire_slot(self._ordinary, stack)
            yield Admission(self._limits, self._ordinary, self._large, stack)


class Admission:
    """The reservations of one request, which `stack` releases."""

    def __init__(
        self, limits: Limits, ordinary: _Pool, large: _Pool, stack: AsyncExitStack
    ) -> None:
        self._limits, self._ordinary, self._large, self._stack = limits, ordinary, large, stack
        self._is_large = self._has_ordinary_body = False
        self._ordinary_body = AsyncExitStack()
        stack.push_async_exit(self._ordinary_body)

    async def reserve_body(self, size: int) -> None:
        """Wait for memory for a body of `size` bytes. A second call must be for a large body."""
        if size > LARGE_BODY_BYTES:
            await self._move_to_large_pool(size)
        else:
            await self._ordinary_body.enter_async_context(self._ordinary.body_budget.reserve(size))
            self._has_ordinary_body = True

    async def run_decode[T](self, function: Callable[[], T], body_size: int, peak_size: int) -> T:
        """Call `function` on a worker thread, once `peak_size` bytes are available for it."""
        if peak_size > self._limits.max_decode_bytes:
            raise HTTPException(
                413,
                f"decoding this image needs {peak_size / MEGABYTE:.0f} MB, over the server's "
                f"--max_decode_megabytes of {self._limits.max_decode_bytes / MEGABYTE:g}",
            )
        pool = self._large if peak_size > LARGE_DECODE_BYTES else self._ordinary
        if pool is self._large and not self._is_large:
            await self._move_to_large_pool(body_size)
        async with pool.decode_budget.reserve(peak_size):
            return await asyncio.wrap_future(pool.executor.submit(function))

    async def _move_to_large_pool(self, body_size: int) -> None:
        budget = self._large.body_budget
        # Waiting with a body in the ordinary pool would make ordinary frames wait too.
        if self._has_ordinary_body and not budget.is_available(body_size):
            raise _create_overload_error()
        await _acquire_slot(self._large, self._stack)
        await self._stack.enter_async_context(budget.reserve(body_size))
        self._is_large = True
        await self._ordinary_body.aclose()


async def _acquire_slot(pool: _Pool, stack: AsyncExitStack) -> None:
    if pool.slots.locked():
        raise _create_overload_error()
    await stack.enter_async_context(pool.slots)


def _create_overload_error() -> HTTPException:
    return HTTPException(503, "the server is overloaded: try again", {"Retry-After": "1"})
