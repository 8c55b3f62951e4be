"""A zip or tar of class folders."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

from clipviz.data import limits
from clipviz.data.folders import is_clutter, label_by_folder
from clipviz.data.images import TOO_LARGE, files_key, is_image_name
from clipviz.data.source import Packed, Source
from clipviz.errors import ClipvizError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | Any]
    problem: str = ""


def read_archive(file: Path) -> Source:
    kept: dict[str, int] = {}  # path -> its place in the archive
    skipped, size = {}, 0
    for place, member in enumerate(_members(file)):
        size += member.size
        limits.check_expansion(size, file.stat().st_size, file)
        limits.check_file_count(place + 1, file)
        # Windows' rules catch both kinds of slash, and drive letters.
        windows = PureWindowsPath(member.name)
        path = "/".join(windows.parts)
        if windows.anchor or ".." in windows.parts:
            skipped[member.name] = "its path leaves the archive"
        elif any(map(is_clutter, windows.parts)):
            continue
        elif member.problem or member.size > limits.MAX_FILE_BYTES:
            skipped[path] = member.problem or TOO_LARGE
        else:
            kept[path] = place

    def files() -> Iterator[tuple[str, bytes]]:
        wanted = {place: path for path, place in kept.items() if is_image_name(path)}
        for place, member in enumerate(_members(file)):
            if place in wanted:
                try:
                    yield wanted[place], member.open().read(member.size)
                except (*_DAMAGE, RuntimeError) as error:  # a zip may need a password or another compression
                    raise ClipvizError(f"Cannot unpack {member.name} from {file}: {error}.") from None

    source = label_by_folder(Packed(partial(files_key, [file]), files, size), sorted(kept), file)
    source.skipped.update({path.encode(errors="replace").decode(): why for path, why in skipped.items()})
    return source


def _members(file: Path) -> Iterator[_Member]:
    try:
        if file.suffix.lower() == ".zip":
            with zipfile.ZipFile(file, metadata_encoding="utf-8") as zipped:
                for info in zipped.infolist():
                    if not info.filename.endswith(("/", "\\")):
                        yield _Member(info.filename, info.file_size, partial(zipped.open, info))
        else:
            with tarfile.open(file) as tar:
                for entry in tar:
                    if not entry.isdir():
                        # tar stores a second name of one file as a hard link, which stays inside the archive.
                        target = tar.getmember(entry.linkname) if entry.islnk() else entry
                        problem = "" if target.isfile() else "a link or a device, not a file"
                        yield _Member(entry.name, target.size, partial(tar.extractfile, target), problem)
    except UnicodeDecodeError:
        raise ClipvizError(f"The names in {file} are not UTF-8. Unpack it yourself and give the folder.") from None
    except (*_DAMAGE, KeyError) as error:
        raise ClipvizError(f"{file} is cut short, or is not an archive: {str(error).splitlines()[0]}") from None
