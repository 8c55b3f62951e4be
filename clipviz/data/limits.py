"""What clipviz refuses to read. Each limit lies well above real use."""

from clipviz.errors import ClipvizError

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2**30  # of one image, table or names file
MAX_FILES = 3_000_000
MAX_CLASSES = 30_000
MAX_PROMPTS = 500_000  # classes x templates
MAX_TEXT_LENGTH = 1000  # characters in a class name or a template
MAX_EXPANSION = 100  # times its own size that an archive may unpack to, once that passes MAX_FILE_BYTES


def check_file_count(count: int, source: object) -> None:
    if count > MAX_FILES:
        raise ClipvizError(f"{source} holds over {MAX_FILES:,} files, which is the limit. Give a part of it.")


def check_expansion(unpacked: int, packed: int, source: object) -> None:
    if unpacked > max(MAX_FILE_BYTES, MAX_EXPANSION * packed):
        raise ClipvizError(
            f"{source} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
            "If you trust it, unpack it yourself and give the folder."
        )
