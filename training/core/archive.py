"""The model archive: a zip of a JSON manifest, its arrays and their SHA-256 checksums.

A model is a tree of dataclasses whose leaves are JSON values and numpy arrays. Loading runs no
stored code: the tree is rebuilt from the type that the caller requests, and each dataclass
validates its array shapes in `__post_init__`.
"""

import hashlib
import io
import zipfile
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from picket.training.core.errors import DamagedModelError
from picket.training.core.stored import decode_stored, encode_stored

FORMAT_VERSION = 1
MANIFEST_MEMBER = "manifest.json"
ARRAYS_MEMBER = "arrays.safetensors"
CHECKSUMS_MEMBER = "SHA256SUMS"


class Archivable(Protocol):
    """A dataclass with declared stored keys that can be the root of an archive."""

    archive_kind: ClassVar[str]


def pack_archive(model: Archivable) -> bytes:
    """Serialise `model` as an archive. Equal models give equal bytes."""
    arrays: dict[str, NDArray[Any]] = {}

    def encode_numpy_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise NotImplementedError(f"cannot store a value of type {type(value).__name__}")
        name = f"array-{len(arrays)}"
        arrays[name] = np.ascontiguousarray(value)
        return name

    document = encode_stored(model, encode_numpy_value)
    manifest = msgspec.json.encode(
        {"format": FORMAT_VERSION, "kind": model.archive_kind, "model": document}
    )
    tensors = safetensors.numpy.save(arrays)
    members = {
        MANIFEST_MEMBER: manifest,
        ARRAYS_MEMBER: tensors,
        CHECKSUMS_MEMBER: _format_checksums(manifest, tensors),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def unpack_archive[T: Archivable](content: bytes, model_type: type[T]) -> T:
    """Load a model of type `model_type` from the bytes of an archive.

    Raises:
        DamagedModelError: The archive is corrupt, of another kind, or in an unknown format.
    """
    manifest_json, tensors = _read_verified_members(content)
    try:
        manifest = msgspec.json.decode(manifest_json, type=dict[str, Any])
        if manifest["format"] != FORMAT_VERSION:
            raise DamagedModelError(
                f"the model is in format {manifest['format']} and this release reads format "
                f"{FORMAT_VERSION}; upgrade Picket",
                code="unsupported_format",
                format=manifest["format"],
            )
        if manifest["kind"] != model_type.archive_kind:
            raise DamagedModelError(
                f"the archive contains a {manifest['kind']}, expected {model_type.archive_kind}",
                code="wrong_archive_kind",
                kind=manifest["kind"],
            )
        arrays = safetensors.numpy.load(tensors)
        return decode_stored(manifest["model"], model_type, lambda _, name: arrays[name])
    except (msgspec.DecodeError, SafetensorError, LookupError, RecursionError) as error:
        raise DamagedModelError(f"the model's manifest or arrays are invalid: {error}") from error


def _read_verified_members(content: bytes) -> tuple[bytes, bytes]:
    """Return the manifest and the arrays of an archive after verifying their checksums."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # Rejecting compression rules out decompression bombs.
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise DamagedModelError("not a Picket model: the zip's members are compressed")
            manifest, tensors, checksums = map(
                archive.read, (MANIFEST_MEMBER, ARRAYS_MEMBER, CHECKSUMS_MEMBER)
            )
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError) as error:
        raise DamagedModelError(f"not a Picket model, or a corrupt one: {error}") from error
    if checksums != _format_checksums(manifest, tensors):
        raise DamagedModelError("the model fails its SHA-256 checksum", code="checksum_mismatch")
    return manifest, tensors


def _format_checksums(manifest: bytes, tensors: bytes) -> bytes:
    """Return both checksums in the format of `sha256sum --check`."""
    return (
        f"{hashlib.sha256(manifest).hexdigest()}  {MANIFEST_MEMBER}\n"
        f"{hashlib.sha256(tensors).hexdigest()}  {ARRAYS_MEMBER}\n"
    ).encode()
