"""Connection handling that uvicorn lacks: a header timeout, and draining of rejected uploads."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADER_TIMEOUT_SECONDS = 10.0
DRAIN_TIMEOUT_SECONDS = 30.0


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection whose next request headers take over `HEADER_TIMEOUT_SECONDS`.

    uvicorn's keep-alive timer starts only after a response, and any received byte cancels it.
    """

    _header_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._start_header_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(exc)

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(HEADER_TIMEOUT_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class DrainMiddleware:
    """Sends a response, then discards the unread request body before the connection can close.

    Closing a socket with unread data resets it, and a client that reads only after sending its
    whole body, such as `urllib`, would never see the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more_body = True

        async def receive_and_track() -> Message:
            nonlocal has_more_body
            message = await receive()
            has_more_body = message.get("more_body", False)
            return message

        async def send_and_drain(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and has_more_body:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
                        while has_more_body:
                            await receive_and_track()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_and_track, send_and_drain)
