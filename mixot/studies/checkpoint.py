"""A study's finished replicates, as a directory of files that are written once and never changed.

Each is a NumPy `.npz` archive that describes itself, so damage to one touches no other.
"""

import contextlib
import io
import json
import os
import tempfile
import time
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixot.batching.cluster import Cluster
from mixot.studies.grid import Cell, Outcomes

VERSION = 1
_PATTERN = "replicates-*.npz"


class CheckpointWarning(UserWarning):
    """A file of a checkpoint could not be read or written."""


class Origin(NamedTuple):
    """What made some replicates.

    Attributes:
        key: The kind and the bits of the study's key.
        experiment: A digest of the cell's traced program and its constants.
        software: The versions and the backend, outside which that digest means nothing.
    """

    key: str
    x64: bool
    experiment: str
    software: str


class Part(NamedTuple):
    """One file: consecutive replicates of one cell."""

    origin: Origin
    cell: Cell
    outcomes: Outcomes

    def encode(self) -> bytes:
        replicates, values = self.outcomes
        header = {
            "version": VERSION,
            "origin": self.origin._asdict(),
            "n": self.cell.n,
            "labels": dict(self.cell.labels),
            "start": int(replicates[0]),
            "results": list(values),
        }
        buffer = io.BytesIO()
        np.savez(buffer, *values.values(), header=json.dumps(header), allow_pickle=False)
        return buffer.getvalue()

    @staticmethod
    def decode(content: bytes) -> "Part":
        if damaged := zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        archive = np.load(io.BytesIO(content), allow_pickle=False)
        header = json.loads(archive["header"].item())
        if header["version"] > VERSION:
            raise NewerFormat(
                f"The checkpoint has format {header['version']}, and this mixot reads up to "
                f"{VERSION}. Upgrade mixot."
            )
        values = {name: archive[f"arr_{i}"] for i, name in enumerate(header["results"])}
        replicates = header["start"] + np.arange(len(archive["arr_0"]))
        cell = Cell(header["n"], tuple(header["labels"].items()))
        return Part(Origin(**header["origin"]), cell, Outcomes(replicates, values))


class NewerFormat(ValueError):
    """The checkpoint was written by a later mixot."""


def read_parts(directory: Path, cluster: Cluster | None = None) -> list[Part]:
    """The parts that are whole. Of several hosts, only the first needs to see the directory."""
    first = cluster is None or cluster.host == 0
    paths = sorted(directory.glob(_PATTERN)) if first else []
    contents = {path.name: _read(path) for path in paths}
    if cluster is not None and cluster.hosts > 1:
        contents = _from_first_host(contents, cluster)
    parts, damaged = [], []
    for name, content in contents.items():
        try:
            parts.append(Part.decode(content))
        except NewerFormat:
            raise
        except Exception:  # Damage can surface as nearly any error of zipfile, NumPy or json.
            damaged.append(name)
    if damaged:
        warnings.warn(
            f"{len(damaged)} file(s) in {directory} cannot be read, such as {damaged[0]}. The rest "
            "are used, and a study runs the lost replicates again. Then delete those files.",
            CheckpointWarning,
            stacklevel=3,
        )
    return parts


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _from_first_host(contents: dict[str, bytes], cluster: Cluster) -> dict[str, bytes]:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    with zipfile.ZipFile(io.BytesIO(cluster.gather(buffer.getvalue())[0])) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class Writer:
    """Saves parts, and holds those that the disk refuses until it takes them."""

    def __init__(self, directory: Path):
        self.directory, self.unsaved, self._error = directory, [], None
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            error.add_note(f"checkpoint= must be a directory that can be written, not {directory}.")
            raise

    def save(self, *parts: Part) -> None:
        self.unsaved.extend(parts)
        try:
            while self.unsaved:
                _write(self.directory, self.unsaved[0])
                del self.unsaved[0]
            self._error = None
        except OSError as error:
            if self._error is None:
                self._warn(f"{error}. The study goes on in memory, and keeps trying to save.")
            self._error = error

    def close(self) -> None:
        self.save()
        if lost := sum(len(part.outcomes.replicates) for part in self.unsaved):
            self._warn(
                f"{self._error}. It lacks {lost} replicates, which a later run would repeat."
            )

    def _warn(self, message: str) -> None:
        text = f"The checkpoint in {self.directory} could not be written: {message}"
        warnings.warn(text, CheckpointWarning, stacklevel=4)


def _write(directory: Path, part: Part) -> None:
    """The file appears whole or not at all. Its name sorts in the order of writing."""
    name = _PATTERN.replace("*", f"{time.time_ns()}-{os.urandom(4).hex()}")
    temporary = directory / f".{name}.partial"
    try:
        with temporary.open("wb") as file:
            file.write(part.encode())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(directory / name)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def as_directory(checkpoint: Any) -> Path:
    if not isinstance(checkpoint, str | os.PathLike) or checkpoint == "":
        raise TypeError(f"checkpoint must be the path of a directory, not {checkpoint!r}.")
    return Path(checkpoint).expanduser()
