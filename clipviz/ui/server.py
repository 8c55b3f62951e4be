"""The server around the pages: who may reach it, and when it turns public."""

import ctypes
import ipaddress
import os
import platform
from pathlib import Path, PurePosixPath

import streamlit as st
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from clipviz import access
from clipviz.paths import plotly_script
from clipviz.ui import charts
from clipviz.ui.password import PasswordMiddleware

SHELL = str(Path(__file__).with_name("shell.py"))
_PASSWORD = "CLIPVIZ_PASSWORD"


def middleware() -> list[Middleware]:
    """Also turns the process public if its settings let another machine reach it."""
    hosts = st.get_option("server.allowedHosts") or ["*"]
    if not all(map(is_loopback, [st.get_option("server.address"), *hosts])):
        _go_public()
    if settings := access.public():
        _give_memory_back()
        if settings.fetch:
            from clipviz.jobs.visitors import fetch_backbones

            fetch_backbones(settings.fetch)
    # Streamlit checks the Host header on its WebSocket alone. This extends the check to every other route.
    stack = [Middleware(TrustedHostMiddleware, allowed_hosts=hosts), Middleware(PublicMiddleware)]
    return [*stack, Middleware(PasswordMiddleware, password=password)] if (password := _password()) else stack


def routes() -> list[Route]:
    def script(_: Request) -> FileResponse:
        return FileResponse(plotly_script(), headers={"Cache-Control": "private, max-age=31536000, immutable"})

    return [Route(str(PurePosixPath("/", st.get_option("server.baseUrlPath"), charts.SCRIPT)), script)]


def hide_traceback(error: Exception) -> bool:
    """The log still has it."""
    if access.public():
        st.error("Something went wrong on the server. Try another view.", icon=":material/error:")
    return bool(access.public())


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class PublicMiddleware:
    """Settings do not say where uvicorn listens when it is started directly. Each connection does."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not is_loopback((scope.get("server") or [None])[0]):
            _go_public()
        if scope.get("method") == "PUT" and access.public():
            await PlainTextResponse("A public demo takes no uploads.", 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def _go_public() -> None:
    access.go_public(access.public() or access.Public())


def _give_memory_back() -> None:
    """glibc keeps freed arrays in a heap for each thread, and Streamlit starts a thread for every click."""
    if platform.libc_ver()[0] == "glibc":
        arena_max, mmap_threshold, libc = -8, -3, ctypes.CDLL(None)
        libc.mallopt(arena_max, 1)
        libc.mallopt(mmap_threshold, 2**18)


def _password() -> str:
    # A secrets file that exists but cannot be parsed raises here, so the server does not start unprotected.
    has_secrets = any(Path(file).exists() for file in st.get_option("secrets.files"))
    return str(os.environ.get(_PASSWORD) or (st.secrets.get(_PASSWORD, "") if has_secrets else ""))
