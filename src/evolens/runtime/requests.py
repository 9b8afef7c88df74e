"""Authorizing a request, and reading the image that it uploads."""

import asyncio
import hmac
import io
import ipaddress
import re
from email.message import Message
from email.parser import HeaderParser
from itertools import islice, pairwise

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from evolens.runtime.admission import LARGE_BODY_BYTES, Admission

UPLOAD_TIMEOUT_SECONDS = 30.0
_MAX_FORM_PARTS = 32
_MAX_PART_HEADER_BYTES = 8192


def authorize_request(request: Request, token: str | None) -> None:
    """Raise 401 unless the request has `token`; with no `token`, 403 for a cross-site request."""
    if token is not None:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        is_match = hmac.compare_digest(credentials.strip().encode(), token.encode())
        if scheme.lower() != "bearer" or not is_match:
            message = "missing or wrong token: send the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    # A local browser lets any site reach loopback, by DNS rebinding even under its own name.
    host = request.headers.get("host", "localhost")
    if not _is_loopback(host) or request.headers.get("origin") not in (None, f"http://{host}"):
        raise HTTPException(403, "without a token, Host and Origin must be this server on loopback")


async def read_upload(
    request: Request, admission: Admission, max_body_bytes: int
) -> tuple[bytes, str | None]:
    """Return the uploaded image and its file name: the body, or the one file of a form.

    The route's `max_body_size` enforces `max_body_bytes`; here it only sizes the reservation.
    """
    # A chunked body has no declared size, and counts as ordinary until it outgrows that.
    reserved_size = int(request.headers.get("content-length", LARGE_BODY_BYTES))
    if "transfer-encoding" in request.headers or reserved_size > max_body_bytes:
        reserved_size = min(LARGE_BODY_BYTES, max_body_bytes)
    await admission.reserve_body(reserved_size)
    with io.BytesIO() as buffer:  # `getvalue` shares its memory, where a join would double it
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    if buffer.tell() + len(chunk) > reserved_size:
                        await admission.reserve_body(reserved_size := max_body_bytes)
                    buffer.write(chunk)
        except TimeoutError:
            message = f"the upload took over {UPLOAD_TIMEOUT_SECONDS:g} seconds"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        except ClientDisconnect:
            raise HTTPException(400, "the client disconnected during the upload") from None
        body = buffer.getvalue()
    headers = Message()
    headers["content-type"] = request.headers.get("content-type", "")
    if headers.get_content_type() != "multipart/form-data":
        return body, None
    return _extract_form_file(body, headers.get_boundary(""))


def _extract_form_file(body: bytes, boundary: str) -> tuple[bytes, str | None]:
    """Parse a form in memory. Starlette's parser would spool every large frame to disk."""
    delimiter = b"--" + boundary.encode()
    matches = islice(re.finditer(re.escape(b"\r\n" + delimiter), body), _MAX_FORM_PARTS)
    spans = [(0, len(delimiter))] * body.startswith(delimiter) + [m.span() for m in matches]
    files = []
    for (_, start), (end, _) in pairwise(spans):
        header_end = body.find(b"\r\n\r\n", start, min(end, start + _MAX_PART_HEADER_BYTES))
        header_text = body[start : max(header_end, 0)].decode(errors="replace")
        headers = HeaderParser().parsestr(header_text.lstrip())
        name = headers.get_filename()
        if name is not None or headers.get_param("name", header="content-disposition") == "file":
            files.append((slice(header_end + 4, end), name))
    if len(files) != 1:
        raise HTTPException(400, f"a form must hold 1 file, got {len(files)}")
    return body[files[0][0]], files[0][1]


def _is_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return name.lower() == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
