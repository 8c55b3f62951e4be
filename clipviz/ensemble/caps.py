"""What a public server lets visitors' fits take: size, time and concurrency."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from clipviz import access
from clipviz.errors import ClipvizError

PUBLIC_TRAINING_VALUES = 20_000_000  # logits and features that one fit holds
PUBLIC_FIT_SECONDS = 20
PUBLIC_PAGE_SECONDS = 180  # for all the fits of one view, and the waits between them

_slot = threading.RLock()
_deadline = ContextVar("deadline", default=float("inf"))


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Has no effect on a private server."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds) if access.public() else float("inf"))
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise ClipvizError("That takes longer than this public demo allows. Try fewer backbones, labels or steps.")


@contextmanager
def turn_to_fit() -> Iterator[None]:
    """On a public server one fit runs at a time, which also bounds the memory."""
    if not access.public():
        yield
        return
    if not _slot.acquire(timeout=min(PUBLIC_PAGE_SECONDS, max(0, _deadline.get() - time.monotonic()))):
        raise ClipvizError("The server is busy with other visitors’ training. Try again in a minute.")
    try:
        check_time()
        with time_limit(PUBLIC_FIT_SECONDS):
            yield
    finally:
        _slot.release()
