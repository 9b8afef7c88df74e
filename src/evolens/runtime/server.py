"""The HTTP API and its web page."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evolens.core.decoding import ImageDecoder
from evolens.core.errors import ImageError, ImageTooLargeError
from evolens.runtime.admission import MEGABYTE, AdmissionController, Limits
from evolens.runtime.connections import DrainMiddleware
from evolens.runtime.examination import Examination
from evolens.runtime.heatmap import render_thumbnail
from evolens.runtime.inspector import Inspector
from evolens.runtime.metrics import ServerMetrics
from evolens.runtime.requests import authorize_request, read_upload
from evolens.runtime.verdicts import Verdict

_THUMBNAIL_SIDE = 512
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; connect-src 'self'; script-src 'self'; "
    "style-src 'unsafe-inline'; frame-ancestors 'none'"
)
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY_SCHEMA = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}}},
    },
}
_ERROR_DESCRIPTIONS = {
    400: "Not a readable image",
    401: "Missing or wrong token",
    403: "A cross-site request to a server without a token",
    408: "The upload timed out",
    413: "The body or the decoded image is too large",
    422: "An invalid query parameter",
    503: "Overloaded: try again",
}


@dataclass(frozen=True)
class PredictResponse(Verdict):
    """A verdict. With `pictures`, also data URIs of the frame and of any heat map."""

    frame: str | None = None
    heatmap: str | None = None


@dataclass(frozen=True)
class ErrorResponse:
    """The cause of a 4xx or 5xx status."""

    error: str


class _ErrorMiddleware:
    """Counts error responses, and turns the body limit's plain-text 413 into an `ErrorResponse`."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics, body_limit_message: str) -> None:
        self._app, self._metrics, self._body_limit_message = app, metrics, body_limit_message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_replaced = False

        async def send_or_replace(message: Message) -> None:
            nonlocal is_replaced
            if (status := message.get("status", 200)) >= 400:
                self._metrics.errors.labels(status).inc()
            if status == 413 and (b"content-type", b"application/json") not in message["headers"]:
                is_replaced = True
                await JSONResponse({"error": self._body_limit_message}, 413)(scope, receive, send)
            if not is_replaced:
                await send(message)

        await self._app(scope, receive, send_or_replace)


def _catch_image_error[T](function: Callable[[], T]) -> T | HTTPException:
    """Return the error, since a traceback across threads would keep the image in a cycle."""
    try:
        return function()
    except ImageError as error:
        return HTTPException(413 if isinstance(error, ImageTooLargeError) else 400, str(error))


def _create_error_response(error: HTTPException) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _inspect_image(
    examine: Callable[[], Examination], metrics: ServerMetrics, has_pictures: bool
) -> dict[str, Any]:
    examination = examine()
    metrics.record_frame(examination)
    content = asdict(examination.verdict)
    if has_pictures:
        content["frame"] = render_thumbnail(examination.frame, None, _THUMBNAIL_SIDE)
        if (evidence := examination.compute_evidence()) is not None:
            content["heatmap"] = render_thumbnail(examination.frame, evidence, _THUMBNAIL_SIDE)
    return content


def create_app(inspector: Inspector, token: str | None, limits: Limits) -> FastAPI:
    """Create the ASGI application. With `token` None, it answers only requests to loopback."""
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(title="Evolens", version=version("evolens"), docs_url=None, redoc_url=None)
    metrics, package = ServerMetrics(inspector), files("evolens.runtime")
    controller = AdmissionController(limits, inspector.threads)
    header_executor = ThreadPoolExecutor(1)  # some parsers copy the file, so one at a time
    body_limit_message = (
        f"the upload is over the server's limit: --max_megabytes is "
        f"{limits.max_body_bytes / MEGABYTE:g}"
    )
    app.add_middleware(_ErrorMiddleware, metrics, body_limit_message)
    app.add_middleware(DrainMiddleware)

    async def authorize(request: Request) -> None:
        authorize_request(request, token)

    guards = [Depends(authorize), *([Depends(HTTPBearer(auto_error=False))] if token else [])]

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        if error.detail == "Content Too Large":  # from the body limit, for a chunked body
            error = HTTPException(413, body_limit_message)
        return _create_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_query_error(_: Request, error: RequestValidationError) -> Response:
        causes = "; ".join(f"{cause['loc'][-1]}: {cause['msg']}" for cause in error.errors())
        return _create_error_response(HTTPException(422, causes))

    @app.post(
        "/predict",
        dependencies=guards,
        max_body_size=limits.max_body_bytes,
        response_model=PredictResponse,
        responses={
            status: {"model": ErrorResponse, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
        openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA},
    )
    async def predict(request: Request, pictures: bool = False) -> Response:
        """Inspect one image, sent as the request body or as the file of a form."""
        async with controller.admit() as admission:
            data, name = await read_upload(request, admission, limits.max_body_bytes)
            start = time.perf_counter()
            model_file = inspector.model_file  # the estimate holds only for its preprocessing
            peak_size = await asyncio.get_running_loop().run_in_executor(
                header_executor,
                _catch_image_error,
                lambda: ImageDecoder(data).estimate_peak_bytes(model_file.card.preprocessing),
            )
            if isinstance(peak_size, HTTPException):
                return _create_error_response(peak_size)
            examine = partial(inspector.examine, data, name, model_file)
            inspect = partial(_inspect_image, examine, metrics, pictures)
            content = await admission.run_decode(
                partial(_catch_image_error, inspect), len(data), peak_size
            )
        if isinstance(content, HTTPException):
            return _create_error_response(content)
        metrics.latency.observe(time.perf_counter() - start)
        return JSONResponse(content)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        """Report that the server is up, and its model. Needs no token."""
        return {"status": "ok", "model": inspector.model}

    @app.get("/metrics", dependencies=guards, response_class=Response)
    async def get_metrics() -> Response:
        """Return counts, latency and drift, for Prometheus."""
        return Response(metrics.encode_text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        html = (package / "page.html").read_bytes()
        return HTMLResponse(html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    @app.get("/page.js", include_in_schema=False)
    async def get_script() -> Response:
        return Response((package / "page.js").read_bytes(), media_type="text/javascript")

    return app
