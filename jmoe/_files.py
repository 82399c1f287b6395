"""The one way that jmoe writes files: all of them appear, or what was there stays."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

PathLike = str | os.PathLike[str]

#: What the name of a folder of unfinished files starts with. Only a hard kill leaves one behind.
PARTIAL = ".partial-"


@dataclasses.dataclass(frozen=True)
class Destination:
    """Some files in a folder. The folder itself, and all else in it, is left alone.

    Attributes:
        folder: It is made if it is missing.
        names: The files to write or remove. The first is the main file, without which the others
            do not load.
        overwrite: Whether any of them may exist.
        inputs: Files that are being read, which must not be among those replaced.
    """

    folder: Path
    names: tuple[str, ...]
    overwrite: bool
    inputs: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        self.check()  # Before any work is done.

    def check(self) -> None:
        """Raises if writing would fail, or would destroy something that it should not."""
        nearest = next(p for p in (self.folder, *self.folder.absolute().parents) if p.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} exists and is no folder")
        needed = {_entry(link): path for path in self.inputs for link in _links(path)}
        for path in self.files():
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder, so it cannot be written as a file")
            if source := needed.get(_entry(path)):
                raise FileExistsError(
                    f"{path} is where {source} is read from, so it cannot be replaced; "
                    "write elsewhere"
                )
            if not self.overwrite:
                raise FileExistsError(f"{path} exists; --overwrite, or overwrite=True, replaces it")

    def files(self) -> list[Path]:
        """Those that exist, if only as a broken link."""
        return [path for name in self.names if os.path.lexists(path := self.folder / name)]

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder to write the files in. Those left out are removed from an old output."""
        with _made(self.folder):
            scratch = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=self.folder))
            new, old = scratch / "new", scratch / "old"
            try:
                new.mkdir()
                yield new
                for path in new.iterdir():
                    with path.open("r+b") as file:
                        os.fsync(file.fileno())
                self.check()  # Something may have been put there since.
                self._swap(new, old)
            finally:
                # Old files that could not be put back are the only copies.
                shutil.rmtree(new if old.exists() else scratch, ignore_errors=True)

    def _swap(self, new: Path, old: Path) -> None:
        """Moves what is there to `old`, and the files of `new` in. `old` is gone afterwards."""
        # The main file leaves first and comes last, so it never lies beside another's weights.
        leaving = [(path, old / path.relative_to(self.folder)) for path in self.files()]
        coming = [(new / n, self.folder / n) for n in reversed(self.names) if (new / n).exists()]
        if len(coming) == 1 and self.files() in ([], [coming[0][1]]):
            os.replace(*coming[0])  # One step, so that a reader never finds it missing.
            return
        try:
            for source, target in leaving + coming:
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
        except BaseException:
            _undo(leaving, coming, old)
            _give_up(old)
            raise
        _give_up(old)


def _give_up(old: Path) -> None:
    """Deleting takes time, and a half-deleted folder must not pass for the only copies."""
    if old.exists():
        old.replace(old.with_name("unwanted"))


def _undo(
    leaving: Sequence[tuple[Path, Path]], coming: Sequence[tuple[Path, Path]], old: Path
) -> None:
    """Reverses the moves that were made. The disk says which: an interrupt can come at any time."""
    try:
        for source, target in reversed([*leaving, *coming]):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
    except OSError as error:
        raise OSError(f"the old files could not be put back, and are in {old}: {error}") from error


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents. After a failure it removes those that it made, if empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def _links(path: Path) -> Iterator[Path]:
    """A path that exists, and each that it leads through on the way to its file."""
    yield path
    while path.is_symlink():
        yield (path := path.parent / path.readlink())


def _entry(path: Path) -> tuple[int, int, int]:
    """Identifies a file in its folder, however either is spelled. A hard link elsewhere differs."""
    file = path.lstat()
    return file.st_dev, file.st_ino, path.parent.stat().st_ino
