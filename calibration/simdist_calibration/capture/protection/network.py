"""Holds back connections, but for downloads of configurations, tokenizers and data sets."""

import errno
import os
import socket
from collections.abc import Callable
from contextvars import ContextVar
from email.message import Message
from functools import partial
from io import BytesIO
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from simdist_calibration.capture.importing import rebind, when_imported
from simdist_calibration.capture.protection.callers import AuditChecks, is_called_by
from simdist_calibration.capture.protection.hub import is_weights, weights_refusal

_DOWNLOADERS = ("huggingface_hub", "datasets", "tiktoken")
_ANSWER = b"{}"
_is_downloading = ContextVar("is_downloading", default=False)


def hold_back(scratch: str, held_back: set[str]) -> AuditChecks:
    """A post by requests, httpx or urllib is answered "200 OK" on the spot. Other connections are refused."""
    when_imported("requests", partial(_patch_requests, held_back))
    when_imported("urllib.request", partial(_patch_urllib, held_back))
    for name in ("httpx", "httpx2"):
        when_imported(name, partial(_patch_httpx, held_back))
    when_imported("fsspec.asyn", _patch_fsspec)

    def check(_: object, address: Any) -> None:
        if address is None or _is_downloading.get():
            return
        is_remote = isinstance(address, tuple)
        host = str(address[0]) if is_remote else os.fsdecode(address)
        if is_remote or not host.startswith((f"{scratch}/", "\0")):  # where workers talk to their parent
            held_back.add(f"a connection to {host}")
            cause = f"a capture holds back connections, as to {host}: download what the script needs first"
            raise ConnectionRefusedError(errno.ECONNREFUSED, cause)

    def connect_ex(self: socket.socket, address: Any) -> int:
        try:
            self.connect(address)
        except OSError as error:
            return error.errno or errno.ETIMEDOUT
        return 0

    socket.socket.connect_ex = connect_ex  # type: ignore[method-assign, assignment]
    return dict.fromkeys(["socket.connect", "socket.sendto", "socket.sendmsg"], check)


def _download(send: Callable[[], Any]) -> Any:
    token = _is_downloading.set(True)
    try:
        return send()
    finally:
        _is_downloading.reset(token)


def _route(
    held_back: set[str], method: str, url: str, send: Callable[[], Any], answer: Callable[[], Any]
) -> Any:
    parts = urlsplit(url)
    if method not in ("GET", "HEAD") and "/paths-info" not in parts.path:  # the Hub's one query by POST
        held_back.add(f"a post to {parts.hostname}")
        return answer()
    if is_called_by(*_DOWNLOADERS):
        return _download(send)
    if is_weights(parts.path):
        raise weights_refusal(url)
    return send()  # its connection is refused, in the way that the library's callers expect


def _patch_requests(held_back: set[str], requests: ModuleType) -> None:
    original = requests.adapters.HTTPAdapter.send

    def send(adapter: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        def answer() -> Any:
            response = requests.Response()
            vars(response).update(status_code=200, raw=BytesIO(_ANSWER), request=request, url=request.url)
            return response

        real = partial(original, adapter, request, *arguments, **options)
        return _route(held_back, request.method, request.url, real, answer)

    requests.adapters.HTTPAdapter.send = send


def _patch_httpx(held_back: set[str], httpx: ModuleType) -> None:
    original = httpx.HTTPTransport.handle_request

    def handle_request(transport: Any, request: Any) -> Any:
        answer = partial(httpx.Response, 200, content=_ANSWER)
        return _route(
            held_back, request.method, str(request.url), partial(original, transport, request), answer
        )

    httpx.HTTPTransport.handle_request = handle_request


def _patch_urllib(held_back: set[str], urllib: ModuleType) -> None:
    original = urllib.AbstractHTTPHandler.do_open

    def do_open(handler: Any, connection: Any, request: Any, **options: Any) -> Any:
        def answer() -> Any:
            response = urllib.addinfourl(BytesIO(_ANSWER), Message(), request.full_url, 200)
            response.msg = "OK"
            return response

        real = partial(original, handler, connection, request, **options)
        return _route(held_back, request.get_method(), request.full_url, real, answer)

    urllib.AbstractHTTPHandler.do_open = do_open


def _patch_fsspec(fsspec: ModuleType) -> None:
    """`datasets` reads URLs on fsspec's own thread, which inherits our context but not our stack."""
    original = fsspec.sync

    def sync(loop: Any, func: Any, *arguments: Any, **options: Any) -> Any:
        real = partial(original, loop, func, *arguments, **options)
        owner = getattr(func, "__self__", next(iter(arguments), None))
        is_http = type(owner).__module__ == "fsspec.implementations.http"
        return _download(real) if is_http and is_called_by("datasets") else real()

    rebind([(original, sync)])
