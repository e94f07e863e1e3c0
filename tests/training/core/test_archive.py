import io
import zipfile
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from numpy.typing import NDArray

from picket.training.core import archive
from picket.training.core.archive import FORMAT_VERSION, pack_archive, unpack_archive
from picket.training.core.errors import DamagedModelError
from picket.training.core.stored import declare_stored_keys, decode_stored, encode_stored


@declare_stored_keys(threshold="reach")
@dataclass
class Rule:
    threshold: float = 1.0


@declare_stored_keys("name", "values", "rules", "by_name", "default")
@dataclass
class Weights:
    archive_kind: ClassVar[str] = "Weights"

    name: str
    values: NDArray[np.float32]
    rules: tuple[Rule, ...]
    by_name: dict[str, Rule]
    default: Rule | None


VALUES = np.arange(6, dtype=np.float32).reshape(2, 3).T
WEIGHTS = Weights("a", VALUES, (Rule(2.0),), {"b": Rule(3.0)}, Rule(4.0))


def test_round_trip_preserves_model_and_bytes():
    restored = unpack_archive(pack_archive(WEIGHTS), Weights)

    assert (restored.name, restored.rules, restored.default) == ("a", (Rule(2.0),), Rule(4.0))
    np.testing.assert_array_equal(restored.values, VALUES, strict=True)
    assert pack_archive(restored) == pack_archive(WEIGHTS)


def test_nested_dataclasses_use_declared_keys():
    document = encode_stored(WEIGHTS, enc_hook=lambda array: "array")

    assert document["rules"] == [{"reach": 2.0}]
    assert document["by_name"] == {"b": {"reach": 3.0}}
    assert document["default"] == {"reach": 4.0}


def test_unknown_key_is_rejected_instead_of_loading_the_default():
    assert decode_stored({"reach": 1.825}, Rule) == Rule(1.825)
    with pytest.raises(ValueError, match="'threshold'"):
        decode_stored({"threshold": 1.825}, Rule)


def test_field_without_declared_key_fails_at_class_definition():
    with pytest.raises(TypeError, match="distance"):

        @declare_stored_keys("reach")
        @dataclass
        class Renamed:
            distance: float


# zipfile warns about some corrupt headers before it reads the members.
@pytest.mark.filterwarnings("ignore:Overlapped entries")
def test_bit_flip_or_truncation_never_changes_a_model_silently():
    content = pack_archive(WEIGHTS)
    for offset in range(len(content)):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for corrupted in (content[:offset], flipped):
            try:
                restored = unpack_archive(corrupted, Weights)
            except DamagedModelError:
                continue
            assert pack_archive(restored) == content


def test_edited_manifest_fails_checksum():
    edited = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(pack_archive(WEIGHTS))) as old,
        zipfile.ZipFile(edited, "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"a"', b'"b"'))

    with pytest.raises(DamagedModelError) as raised:
        unpack_archive(edited.getvalue(), Weights)
    assert raised.value.code == "checksum_mismatch"


def test_newer_format_is_rejected(monkeypatch):
    with monkeypatch.context() as newer_release:
        newer_release.setattr(archive, "FORMAT_VERSION", FORMAT_VERSION + 1)
        content = pack_archive(WEIGHTS)

    with pytest.raises(DamagedModelError) as raised:
        unpack_archive(content, Weights)
    assert raised.value.code == "unsupported_format"
    assert raised.value.details == {"format": FORMAT_VERSION + 1}
