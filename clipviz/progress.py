"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # stage, done, total; a total of 0 only announces the stage


def no_progress(stage: str, done: int, total: int) -> None:
    pass
