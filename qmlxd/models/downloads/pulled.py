"""Records what `qmlxctl pull` has fetched, so that the daemon serves it and `qmlxctl rm` deletes nothing else.

Each model has one file, which is replaced whole. qmlxctl writes it under that model's lock, and the daemon only reads.
"""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from msgspec import Struct, field

from qmlxd.core.errors import UserError
from qmlxd.models.task import task_of
from qmlxd.util.system.files import write_atomically


class PulledModel(Struct):
    name: str  # at the hub
    folder: str | None = None  # its snapshot, from the end of a pull until `rm` begins
    is_mtp: bool = field(default=False, name="is_head")
    files: list[str] = []  # that a pull has made, or was about to; not those that were there already

    @property
    def is_served(self) -> bool:
        return self.folder is not None and not self.is_mtp

    def is_served_beside_cluster(self) -> bool:
        """Whether it embeds or reranks: a cluster swaps in no other model that generates. This reads its files."""
        return self.folder is not None and self.is_served and task_of(Path(self.folder)) != "generate"


class Records(NamedTuple):
    models: list[PulledModel]  # by name
    damaged: list[Path]


class BeingPulledError(UserError):
    """Another process holds a model's record."""


class PulledModels:
    """The folder of the records."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self) -> Records:
        read = {file: _read(file) for file in self._folder.glob("*.json")}
        models = sorted(filter(None, read.values()), key=lambda model: model.name.casefold())
        return Records(models, [file for file, model in read.items() if not model])

    def served(self) -> list[PulledModel]:
        return [model for model in self.read().models if model.is_served]

    def served_names(self) -> list[str]:
        return [model.name for model in self.served()]

    def find(self, name: str) -> PulledModel | None:
        """Return a model's record, in any letter case: the hub has no two names that differ only so."""
        return _read(self._file(name))

    @contextmanager
    def editing(self, name: str, wait: bool) -> Iterator["RecordEditor"]:
        """Lock a model's record. Raises BeingPulledError if another process has it, unless it should `wait`."""
        file = self._file(name)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise BeingPulledError(f"another qmlxctl is pulling or removing {name}") from error
            yield RecordEditor(file, _read(file) or PulledModel(name))

    def _file(self, name: str) -> Path:
        return self._folder / f"{xxhash.xxh3_64_hexdigest(name.casefold().encode(errors='replace'))}.json"


class RecordEditor:
    """Changes one record. Each change is on disk when its call returns."""

    def __init__(self, file: Path, model: PulledModel) -> None:
        self.model = model
        self._file = file
        self._lock = threading.Lock()  # a download has several threads

    def add_files(self, files: list[Path]) -> None:
        """Record files before they are made, so that a pull that is killed leaves none unrecorded."""
        with self._lock:
            self.model.files = sorted({*self.model.files, *(str(file.absolute()) for file in files)})
            self._write()

    def set_folder(self, folder: Path | None, is_mtp: bool = False) -> None:
        self.model.folder = str(folder.absolute()) if folder else None
        self.model.is_mtp = is_mtp
        self._write()

    def delete(self) -> None:
        self._file.unlink(missing_ok=True)

    def _write(self) -> None:
        write_atomically(self._file, msgspec.json.encode(self.model), sync=True)


def _read(file: Path) -> PulledModel | None:
    try:
        model = msgspec.json.decode(file.read_bytes(), type=PulledModel)
    except (OSError, ValueError, RecursionError):
        return None
    return model if model.name and model.name.isprintable() else None
