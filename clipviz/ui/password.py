"""An access password in front of every route: pages, the WebSocket that carries thumbnails, and downloads."""

import asyncio
import hashlib
import hmac
from urllib.parse import parse_qs

from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_COOKIE = "clipviz_access"
_SECONDS_A_WRONG_GUESS = 0.5
_LONGEST_FORM = 4096
_FORM = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>clipviz</title><style>:root{color-scheme:light dark;font:16px system-ui}body{display:grid;place-content:center;
min-height:90vh}h1{color:#6366f1}input,button{
font:inherit;padding:.5em .8em;border:1px solid #8790a5;border-radius:.5em}</style>
<form method="post"><h1>clipviz</h1><p>MESSAGE</p>
<input type="password" name="password" aria-label="Password" autofocus> <button>Enter</button></form></html>"""


class PasswordMiddleware:
    def __init__(self, app: ASGIApp, password: str) -> None:
        self.app, self._password, self._guessing = app, password.encode(), asyncio.Lock()
        # Derived, so that a visitor stays in across restarts, and slow to guess the password from.
        self._token = hashlib.pbkdf2_hmac("sha256", self._password, _COOKIE.encode(), 200_000).hex()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/_stcore/health" or self._is_admitted(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose(1008)(scope, receive, send)
        else:
            response = await self._challenge(Request(scope, receive))
            response.headers["Cache-Control"] = "no-store"
            await response(scope, receive, send)

    def _is_admitted(self, scope: Scope) -> bool:
        return hmac.compare_digest(HTTPConnection(scope).cookies.get(_COOKIE, "").encode(), self._token.encode())

    async def _challenge(self, request: Request) -> Response:
        length = request.headers.get("content-length", "")
        if request.method != "POST" or not length.isdecimal() or int(length) > _LONGEST_FORM:
            return HTMLResponse(_FORM.replace("MESSAGE", "This demo needs a password."), 401)
        guess = parse_qs((await request.body()).decode(errors="replace")).get("password", [""])[0]
        async with self._guessing:  # one at a time, so that parallel guesses gain nothing
            if not hmac.compare_digest(guess.encode(), self._password):
                await asyncio.sleep(_SECONDS_A_WRONG_GUESS)
                return HTMLResponse(_FORM.replace("MESSAGE", "That is not the password."), 401)
        response = RedirectResponse(f"?{request.url.query}", 303)  # relative, so that it survives a proxy
        secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        response.set_cookie(_COOKIE, self._token, httponly=True, secure=secure)
        return response
