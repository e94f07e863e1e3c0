import stat

import pytest

from picket.app.core.files import stage_file, write_file_atomically


@pytest.mark.parametrize("fsync", [False, True])
def test_atomic_write_replaces_the_file_with_owner_only_permissions(tmp_path, fsync):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    write_file_atomically(path, b"new", fsync=fsync)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_failed_write_preserves_the_original_file(tmp_path):
    path = tmp_path / "state"
    path.write_bytes(b"old")
    with pytest.raises(RuntimeError), stage_file(path) as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise RuntimeError
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
