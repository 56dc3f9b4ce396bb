"""Turns the cells of `--image` columns, which hold paths or URLs, into what a request needs."""

import base64
import mimetypes
import os
import re
import zlib
from pathlib import Path

from gpu_worker.engine.errors import RequestError
from headrace.run.lines import RequestFailure
from jobs.model.limits import MAX_IMAGE_BYTES

URL = re.compile(r"https?://|data:", re.IGNORECASE)


class ImageCells:
    def __init__(self, table_folder: Path) -> None:
        self._folders = table_folder, Path.cwd()
        self._versions: dict[str, int] = {}

    def version(self, cell: str) -> int:
        """Return a number that changes with the file, so that no answer outlives its image."""
        if URL.match(cell.strip()):
            return 0
        if cell not in self._versions:
            try:
                status = (path := self._find(cell)).stat()
                facts = repr((path, status.st_size, status.st_mtime_ns))
            except (RequestFailure, OSError):
                facts = ""
            self._versions[cell] = zlib.crc32(facts.encode())
        return self._versions[cell]

    def url(self, cell: str) -> str:
        """Raise RequestFailure if the cell names no image. No other file leaves this machine."""
        if URL.match(cell.strip()):
            return cell.strip()
        # Pillow is imported only for a table that has images.
        from gpu_worker.engine.image_files import read_size

        try:
            with (path := self._find(cell)).open("rb") as opened:
                file = opened.read(MAX_IMAGE_BYTES + 1)
            if len(file) > MAX_IMAGE_BYTES:
                raise _failure(f"{path.name} is larger than {MAX_IMAGE_BYTES // 2**20} MiB.")
            read_size(file, path.name)
        except OSError as error:
            raise _failure(f"Cannot read {cell[:200]!r}: {error.strerror}.") from None
        except RequestError as error:
            raise _failure(error.message) from None
        media_type = mimetypes.guess_type(path)[0] or "image/jpeg"
        return f"data:{media_type};base64,{base64.b64encode(file).decode()}"

    def _find(self, cell: str) -> Path:
        """A relative path may start from the table's folder, or from the current one."""
        if not (name := cell.strip()) or "\0" in name:
            raise _failure("The row names no image.")
        # A table that was made on Windows has backslashes.
        spellings = (os.path.expanduser(each) for each in (name, name.replace("\\", "/")))  # noqa: PTH111
        paths = [folder / spelling for spelling in spellings for folder in self._folders]
        found = sorted({path.resolve() for path in paths if path.is_file()})
        if len(found) > 1:
            raise _failure(f"{name!r} may be {found[0]} or {found[1]}. Give its whole path.")
        if not found:
            raise _failure(f"There is no file {name[:200]!r}.")
        return found[0]


def _failure(message: str) -> RequestFailure:
    return RequestFailure("invalid_image", message)
