"""Where a checkpoint's files come from: a folder, or the Hugging Face Hub."""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

from jmoe.checkpoints.settings import CheckpointError, Settings
from jmoe.checkpoints.tensors import Tensor, parse_header, read_header

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


class Folder:
    """A checkpoint on disk."""

    headers_only = False

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has none."""
        path = Path(self.name, file)
        return path if path.is_file() else None

    def missing(self, file: str) -> str:
        return f"{Path(self.name, file)} is missing"

    def header(self, file: str) -> dict[str, Tensor] | None:
        path = self.find(file)
        return read_header(path) if path else None

    def folder(self, without: Sequence[str]) -> Path:
        """A folder with at least the files that match none of these patterns."""
        return Path(self.name)


class Hub(Folder):
    """A repository, whose files are downloaded to huggingface_hub's cache as they are needed."""

    def __init__(self, name: str, revision: str | None, headers_only: bool) -> None:
        import huggingface_hub  # Slow to import, and folders do not need it.

        super().__init__(name)
        self._hub, self._revision, self.headers_only = huggingface_hub, revision, headers_only
        self._unreachable = False
        config = self.find("config.json")
        if config and re.fullmatch("[0-9a-f]{40}", config.parent.name):
            self._revision = config.parent.name  # A branch may move while files are being read.

    def find(self, file: str) -> Path | None:
        with self._fetching(file):
            return Path(self._hub.hf_hub_download(self.name, file, revision=self._revision))
        return None

    def missing(self, file: str) -> str:
        if self._unreachable:
            return (
                f"{self.name} is no folder, its {file} is not in the Hugging Face cache, and the "
                "Hub cannot be reached"
            )
        return f"{file} is missing from {self.name} on the Hugging Face Hub"

    def header(self, file: str) -> dict[str, Tensor] | None:
        cached = self._hub.try_to_load_from_cache(self.name, file, revision=self._revision)
        if not self.headers_only or isinstance(cached, str):
            return super().header(file)
        with self._fetching(file):
            found = self._hub.HfApi().parse_safetensors_file_metadata(
                self.name, file, revision=self._revision
            )
            entries = {name: dataclasses.asdict(info) for name, info in found.tensors.items()}
            return parse_header(entries, f"{self.name}/{file}")
        return None

    def folder(self, without: Sequence[str]) -> Path:
        with self._fetching("other files"):
            return Path(
                self._hub.snapshot_download(
                    self.name, revision=self._revision, ignore_patterns=[*without, "*/*"]
                )
            )
        raise CheckpointError(self.missing("list of files"))

    @contextlib.contextmanager
    def _fetching(self, file: str) -> Iterator[None]:
        """Swallows the error for an absent file, and makes any other one line long."""
        from huggingface_hub import errors

        try:
            yield
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
            self._unreachable = True
        except errors.EntryNotFoundError:
            self._unreachable = False
        except CheckpointError:
            raise
        except (
            Exception
        ) as error:  # Which HTTP library raises depends on huggingface_hub's version.
            causes: dict[type, str] = {
                errors.GatedRepoError: "it is gated; accept its terms and run `hf auth login`",
                errors.RepositoryNotFoundError: (
                    "there is no such folder, and no such model on the Hugging Face Hub (for a "
                    "private one, run `hf auth login`)"
                ),
                errors.RevisionNotFoundError: f"it has no revision {self._revision!r}",
            }
            cause = causes.get(type(error)) or " ".join(str(error).split())
            raise CheckpointError(f"cannot fetch {file} of {self.name}: {cause}") from error


def open_source(model: str | os.PathLike[str], revision: str | None, headers_only: bool) -> Folder:
    """A folder if there is one of this name, or else a repository."""
    name = os.path.expanduser(model)
    if os.path.isdir(name):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}, but {name} is a folder, which has none")
        return Folder(name)
    if os.path.exists(name):
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise CheckpointError(f"{name!r} is no folder, and no Hub id such as 'owner/model'")
    return Hub(name, revision, headers_only)


class Shards:
    """A checkpoint's tensors by name. A shard is fetched when one of its tensors is asked for."""

    def __init__(self, source: Folder) -> None:
        self._source = source
        self._headers: dict[str, dict[str, Tensor]] = {}
        if index := source.find(INDEX):
            self.files = _weight_map(Settings.read(index))
        elif (header := source.header(_SINGLE)) is not None:
            self._headers[_SINGLE], self.files = header, dict.fromkeys(header, _SINGLE)
        else:
            raise CheckpointError(
                f"{source.missing(_SINGLE)}, and there is no {INDEX}; jmoe reads only "
                "safetensors, never pickles such as pytorch_model.bin"
            )

    def fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        files = sorted({self.files[name] for name in names} - self._headers.keys())
        # Many headers are fetched at once, but not many downloads, which could not be interrupted.
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            each = pool.map if self._source.headers_only else map
            for file, header in zip(files, each(self._source.header, files), strict=True):
                if header is None:
                    raise CheckpointError(f"{self._source.missing(file)}, though {INDEX} lists it")
                self._headers[file] = header
        for name in names:
            if name not in self._headers[self.files[name]]:
                raise CheckpointError(f"{self.files[name]} lacks {name}, which {INDEX} puts there")
        return {name: self._headers[self.files[name]][name] for name in names}


def _weight_map(index: Settings) -> dict[str, str]:
    files = index.section("weight_map").values
    if not files or not all(isinstance(file, str) for file in files.values()):
        index.refuse("weight_map", "an object that gives each tensor's file")
    for file in set(files.values()):
        path = PureWindowsPath(file)  # It understands both kinds of slash, and drives.
        if path.anchor or ".." in path.parts:
            raise CheckpointError(f"{index.file} points outside its folder, to {file!r}")
        if path.suffix != ".safetensors":
            raise CheckpointError(f"{index.file} points to {file!r}; jmoe reads only safetensors")
    return files
