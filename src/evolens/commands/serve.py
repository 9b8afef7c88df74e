"""`evolens serve`."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import nullcontext

from evolens.commands.arguments import parse_function_args
from evolens.core.errors import EvolensError, UsageError, require

logger = logging.getLogger(__name__)


def serve(
    model: str,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: str | None = None,
    threads: int | None = None,
    max_megabytes: float = 64,
    max_requests: int = 32,
    max_decode_megabytes: float = 1000,
    reload: bool = False,
) -> None:
    """Serve a model file over HTTP, with a web page.

    Args:
        model: A file from `evolens export`.
        port: The port to listen on; 0 takes a free one.
        host: The address to listen on. Any but loopback needs a token.
        token: What clients must send as a bearer token. Prefer the variable EVOLENS_TOKEN,
            which other users of the machine cannot see.
        threads: Compute on at most this many cores. The default is all.
        max_megabytes: Larger uploads get status 413.
        max_requests: With this many requests in progress, further ones get status 503.
        max_decode_megabytes: The memory for decoding large images, shared by all requests.
            An image that needs more gets status 413.
        reload: Switch to the model file whenever it is replaced, between frames.
    """
    token = (token or os.environ.get("EVOLENS_TOKEN", "")).strip() or None
    if token and not (token.isascii() and token.isprintable()):
        raise UsageError("the token must be printable ASCII, since it is sent in a header")
    require(0 <= port <= 65535, "port", "0 to 65535", port)
    for flag, value in [
        ("max_megabytes", max_megabytes),
        ("max_requests", max_requests),
        ("max_decode_megabytes", max_decode_megabytes),
    ]:
        require(0 < value < 1e6, flag, "> 0 and < 1000000", f"{value:g}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--host {host!r} is not an address: {error}") from None
    if not token and not ipaddress.ip_address(address[0]).is_loopback:
        raise UsageError(
            f"other machines could reach {host}, so it needs a token: set EVOLENS_TOKEN or --token"
        )

    # --threads does not limit NumPy's BLAS pool, which has no large matrices to multiply here.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    import uvicorn

    from evolens.runtime.admission import MEGABYTE, Limits
    from evolens.runtime.connections import HeaderTimeoutProtocol
    from evolens.runtime.inspector import Inspector
    from evolens.runtime.server import create_app

    inspector = Inspector(model, threads)
    inspector.warm_up()
    limits = Limits(
        int(max_megabytes * MEGABYTE), int(max_decode_megabytes * MEGABYTE), max_requests
    )
    app = create_app(inspector, token, limits)
    try:
        # Bound here, because uvicorn reports a port in use only in its log.
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise EvolensError(
            f"cannot listen on {host} port {port}: {error.strerror}. Give another --port or --host"
        ) from None
    with listener, inspector.auto_reload() if reload else nullcontext():
        # asyncio sets this only on sockets that it creates; without it a response waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        logger.info(f"Serving {model} (model {inspector.model}) at {url} until Ctrl-C")
        config = uvicorn.Config(
            app,
            http=HeaderTimeoutProtocol,
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=10,
        )
        uvicorn.Server(config).run([listener])


def main(args: Sequence[str]) -> None:
    """Run the command."""
    serve(**parse_function_args("serve", serve, args))
