"""Where an export goes. Its files get their names only once all of them are whole."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Destination:
    """Some files in a folder, whose other contents are left alone. The first is the main file."""

    folder: Path
    names: tuple[str, ...]
    overwrite: bool

    def __post_init__(self) -> None:
        """Refuses before any work is done."""
        nearest = next(p for p in (self.folder, *self.folder.absolute().parents) if p.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} exists and is no folder")
        for path in self.files():
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, so it cannot be written as a file")
            if not self.overwrite:
                raise FileExistsError(f"{path} exists; --overwrite, or overwrite=True, replaces it")

    def files(self) -> list[Path]:
        """Those that exist."""
        return [self.folder / name for name in self.names if (self.folder / name).exists()]

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder to write the files in. Those left out are removed from an old export."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder) as scratch:
            yield Path(scratch)
            self.__post_init__()  # Something may have been put there since.
            # The main file leaves first and comes last, so it never lies beside another's weights.
            for path in self.files():
                path.unlink()
            for name in reversed(self.names):
                if Path(scratch, name).exists():
                    Path(scratch, name).rename(self.folder / name)
