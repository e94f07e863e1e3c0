"""Rotation and truncation, tested with a running follower and with one that restarts."""

import bz2
import gzip
import lzma
import os
import random
import shutil
import subprocess
import time
from compression import zstd
from contextlib import closing

import pytest

from picket.app.follow.files import RotatingLog
from picket.app.follow.follower import LogFollower, LogGap
from picket.app.follow.state import StateFile
from picket.training.core.errors import InputError

LOGROTATE_PATH = shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin")
ZEEK_HEADER = b"#separator \\x09\n#open\t%d\n#fields\tts\tuid\tid.orig_h\tid.orig_p\n"


def format_lines(start, stop):
    return b"".join(b'{"ts":%d,"id.orig_h":"10.0.0.1"}\n' % number for number in range(start, stop))


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


class SimulatedHost:
    def __init__(self, directory, restart_on_poll):
        self.log = directory / "conn.log"
        self.log.touch()
        self.restart_on_poll, self.archive_pattern, self.follower = restart_on_poll, None, None
        self.shipped_bytes, self.gaps, self.max_tracked_files = b"", [], 100

    def start_follower(self):
        self.close()
        state_file = StateFile(self.log.parent, self.log)
        self.follower = LogFollower(
            RotatingLog(self.log, self.archive_pattern),
            state_file,
            batch_bytes=100,
            max_tracked_files=self.max_tracked_files,
        )

    def close(self):
        if self.follower:
            self.follower.log.close()

    def poll_log(self):
        if self.restart_on_poll or not self.follower:
            self.start_follower()
        for update in self.follower.iter_updates():
            if isinstance(update, LogGap):
                self.gaps.append(update)
            else:
                self.shipped_bytes += update.lines
        return self.shipped_bytes

    def get_sibling_path(self, name):
        return self.log.with_name(name)


@pytest.fixture(params=["running", "restarting"])
def host(request, tmp_path):
    host = SimulatedHost(tmp_path, request.param == "restarting")
    yield host
    host.close()


def test_partial_line_is_deferred_until_complete(host):
    append_bytes(host.log, format_lines(0, 1)[:-9])
    assert host.poll_log() == b""
    append_bytes(host.log, format_lines(0, 9)[len(format_lines(0, 1)) - 9 : -9])
    assert host.poll_log() == format_lines(0, 8)
    append_bytes(host.log, format_lines(8, 9)[-9:])
    assert host.poll_log() == host.poll_log() == format_lines(0, 9)


@pytest.mark.parametrize("name", ["conn.log.1", "conn.2026-03-01-14-00-00.log", "conn.log.done"])
def test_late_writes_to_renamed_file_are_shipped(host, name):
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    append_bytes(host.log, format_lines(5, 8)[:-9])
    rotated_path = host.log.rename(host.get_sibling_path(name))
    assert host.poll_log() == format_lines(0, 7)
    host.log.touch()
    append_bytes(rotated_path, format_lines(7, 8)[-9:] + format_lines(8, 9))
    assert host.poll_log() == format_lines(0, 9)
    append_bytes(rotated_path, format_lines(9, 10))
    append_bytes(host.log, format_lines(10, 30))
    assert host.poll_log() == format_lines(0, 30)
    assert host.gaps == []


def test_multiple_compressed_rotations_are_shipped_in_order(host):
    host.get_sibling_path("conn.log.9").write_bytes(format_lines(90, 95))
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    append_bytes(host.log, format_lines(5, 20))
    host.get_sibling_path("conn.log.3.gz").write_bytes(gzip.compress(host.log.read_bytes()))
    host.log.unlink()
    host.get_sibling_path("conn.log.2").write_bytes(format_lines(20, 25))
    host.get_sibling_path("conn.log.1").write_bytes(format_lines(25, 30))
    host.get_sibling_path("conn2.log").write_bytes(format_lines(80, 85))
    append_bytes(host.log, format_lines(30, 35))
    assert host.poll_log() == format_lines(0, 35)
    for name, data in (("conn.log.2", format_lines(20, 25)), ("conn.log.9", format_lines(90, 95))):
        host.get_sibling_path(f"{name}.gz").write_bytes(gzip.compress(data)[:30])
        assert host.poll_log() == format_lines(0, 35)
        host.get_sibling_path(f"{name}.gz").write_bytes(gzip.compress(data))
        host.get_sibling_path(name).unlink()
        assert host.poll_log() == format_lines(0, 35)


@pytest.mark.parametrize("shipped_count", [0, 5])
def test_copytruncate_is_detected_when_log_exceeds_previous_size(host, shipped_count):
    append_bytes(host.log, format_lines(0, shipped_count))
    host.poll_log()
    append_bytes(host.log, format_lines(shipped_count, 8))
    shutil.copy(host.log, host.get_sibling_path("conn.log.1"))
    host.log.write_bytes(format_lines(8, 40))
    assert host.poll_log() == format_lines(0, 40)


def test_polling_during_copytruncate_ships_each_line_once(host):
    append_bytes(host.log, format_lines(0, 8))
    host.poll_log()
    append_bytes(host.log, format_lines(8, 12))
    for size in (50, len(format_lines(0, 12))):
        host.get_sibling_path("conn.log.1").write_bytes(format_lines(0, 12)[:size])
        assert host.poll_log() == format_lines(0, 12)
    append_bytes(host.log, format_lines(12, 14))
    host.poll_log()
    host.log.write_bytes(format_lines(14, 16))
    assert host.poll_log() == format_lines(0, 16)


def test_truncated_log_is_resumed_and_reported(host):
    append_bytes(host.log, format_lines(0, 8))
    host.poll_log()
    host.log.write_bytes(format_lines(0, 3))
    host.poll_log()
    append_bytes(host.log, format_lines(8, 10))
    assert host.poll_log() == format_lines(0, 10)
    host.log.write_bytes(b"\0" * 200 + format_lines(10, 30))
    assert host.poll_log() == host.poll_log() == format_lines(0, 30)
    assert [(gap.path, gap.id.rpartition("-")[2]) for gap in host.gaps] == [
        (host.log, "truncated"),
        (host.log, "missing"),
    ]


def test_log_moved_to_archive_directory_is_shipped(host):
    (day_directory := host.get_sibling_path("archive") / "2026-03-01").mkdir(parents=True)
    if host.restart_on_poll:
        host.archive_pattern = day_directory.parent / "*" / "conn.*.log.gz"
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    append_bytes(host.log, format_lines(5, 9))
    (day_directory / "conn.13:00:00-14:00:00.log.gz").write_bytes(gzip.compress(format_lines(0, 9)))
    host.log.unlink()
    append_bytes(host.log, format_lines(9, 12))
    assert host.poll_log() == format_lines(0, 12)
    assert host.gaps == []


@pytest.mark.parametrize(
    "directories", [("2026-03-01", "2026-03-02"), ("current/old", "current/old")]
)
def test_rotations_in_nearby_directories_are_found_after_restart(tmp_path, directories):
    def write_archive(directory, hour, data):
        path = tmp_path / directory / f"conn.{hour}:00:00-{hour}:59:59.log.gz"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(data))
        os.utime(path, (hour, hour))

    (tmp_path / "current").mkdir()
    with closing(SimulatedHost(tmp_path / "current", restart_on_poll=True)) as host:
        write_archive(directories[0], 10, format_lines(90, 95))
        append_bytes(host.log, format_lines(0, 5))
        host.poll_log()
        write_archive(directories[0], 11, format_lines(0, 9))
        write_archive(directories[1], 12, format_lines(9, 12))
        write_archive("current/another-sensor", 13, format_lines(80, 85))
        host.log.write_bytes(format_lines(12, 15))
        assert host.poll_log() == host.poll_log() == format_lines(0, 15)
        assert host.gaps == []


def test_unacknowledged_batch_is_resent_unchanged(host):
    append_bytes(host.log, format_lines(0, 1))
    host.start_follower()
    with closing(host.follower.iter_updates()) as batches:
        unacknowledged = next(batches)
    append_bytes(host.log, format_lines(1, 9))
    host.log.rename(host.get_sibling_path("conn.log.1"))
    host.start_follower()
    resent_batch, *remaining_batches = host.follower.iter_updates()
    assert (resent_batch.id, resent_batch.lines) == (unacknowledged.id, format_lines(0, 1))
    assert b"".join(batch.lines for batch in remaining_batches) == format_lines(1, 9)


def test_files_with_identical_headers_have_distinct_fingerprints(host):
    header = b"ts\tuid\tid.orig_h\tid.orig_p\n"
    append_bytes(host.log, header + b"1\tC1\t::1\n")
    host.poll_log()
    host.log.write_bytes(header + b"2\tC2\t::1\n")
    assert host.poll_log().endswith(b"2\tC2\t::1\n")


@pytest.mark.parametrize("seed", range(3))
def test_random_rotations_and_restarts_ship_each_line_once(host, seed):
    rng, written_count, lines_by_batch_id = random.Random(seed), 0, {}

    def append_and_maybe_rotate():
        nonlocal written_count
        append_bytes(
            host.log, format_lines(written_count, written_count := written_count + rng.randrange(6))
        )
        rotated_path = host.get_sibling_path(f"conn.log.{written_count}-{rng.getrandbits(40)}")
        match rng.randrange(8):
            case 0:
                host.log.rename(rotated_path)
                host.log.touch()
            case 1:
                shutil.copy(host.log, rotated_path)
                host.log.write_bytes(b"")
            case 2:
                host.get_sibling_path(f"{rotated_path.name}.gz").write_bytes(
                    gzip.compress(host.log.read_bytes())
                )
                host.log.unlink()
                host.log.touch()

    host.start_follower()
    for _ in range(25):
        append_and_maybe_rotate()
        with closing(host.follower.iter_updates()) as batches:
            for batch in batches:
                assert lines_by_batch_id.setdefault(batch.id, batch.lines) == batch.lines
                if rng.random() < 0.3:
                    append_and_maybe_rotate()
                if rng.random() < 0.3:
                    break
        if host.restart_on_poll:
            host.start_follower()
    lines_by_batch_id |= {batch.id: batch.lines for batch in host.follower.iter_updates()}
    assert sorted(b"".join(lines_by_batch_id.values()).split()) == sorted(
        format_lines(0, written_count).split()
    )


def test_oversized_line_does_not_block_log(host):
    data = format_lines(0, 1) + b"x" * 200_000 + b"\n" + format_lines(1, 3)
    append_bytes(host.log, data)
    assert host.poll_log() == data


def test_unknown_log_format_is_rejected(host):
    append_bytes(host.log, b"mysql -pS3cret\n")
    with pytest.raises(InputError) as raised:
        host.poll_log()
    assert raised.value.code == "unknown_log_format"


def wait_for_clock_tick():
    """File times have the resolution of the kernel's tick, at most 10 ms."""
    time.sleep(0.02)


def write_rotated_file(path, data, compress=gzip.compress):
    wait_for_clock_tick()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(data))


@pytest.fixture
def zeekctl_host(tmp_path):
    """A restarting host in zeekctl's layout, where logs/current links to spool/zeek."""
    (tmp_path / "spool/zeek").mkdir(parents=True)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/current").symlink_to(tmp_path / "spool/zeek")
    write_rotated_file(
        tmp_path / "logs/2026-02-28/conn.10:00:00-11:00:00.log.gz", format_lines(90, 95)
    )
    wait_for_clock_tick()
    with closing(SimulatedHost(tmp_path / "logs/current", restart_on_poll=True)) as host:
        yield host


@pytest.mark.parametrize("initial_line_count", [0, 5])
@pytest.mark.parametrize(
    "directives",
    [
        "",
        "compress",
        "compress\ndelaycompress",
        "copytruncate\ncompress",
        "extension .log\ncompress",
        "compress\ncompresscmd /usr/bin/xz\ncompressext .xz",
        "olddir old\ncreateolddir\ncompress",
        "olddir old\ncreateolddir\ncopytruncate",
    ],
)
def test_logrotate_loses_and_repeats_no_line(host, tmp_path, directives, initial_line_count):
    config_path = tmp_path / "logrotate.conf"
    config_path.write_text(f"{host.log} {{\nrotate 9\ncreate\n{directives}\n}}\n")
    config_path.chmod(0o644)

    def append_and_rotate(start, stop):
        append_bytes(host.log, format_lines(start, stop))
        command = [LOGROTATE_PATH, "--force", "--state", tmp_path / "logrotate.status", config_path]
        subprocess.run(command, check=True)
        wait_for_clock_tick()

    append_and_rotate(90, 95)
    append_bytes(host.log, format_lines(0, initial_line_count))
    host.poll_log()
    wait_for_clock_tick()
    append_and_rotate(initial_line_count, 10)
    append_and_rotate(10, 20)
    assert host.poll_log() == format_lines(0, 20)
    append_and_rotate(20, 30)
    append_bytes(host.log, format_lines(30, 35))
    assert host.poll_log() == host.poll_log() == format_lines(0, 35)
    assert host.gaps == []


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("conn.1.log", bytes),
        ("conn.log.1.xz", lzma.compress),
        ("conn.log.1.bz2", bz2.compress),
        ("conn.log-20260301.zst", zstd.compress),
        ("conn.13:00:00-14:00:00-logger-1.log.gz", gzip.compress),
    ],
)
def test_rotated_file_that_was_never_seen_active_is_shipped(host, name, compress):
    host.poll_log()
    write_rotated_file(host.get_sibling_path(name), format_lines(0, 9), compress)
    append_bytes(host.log, format_lines(9, 12))
    assert host.poll_log() == format_lines(0, 12)


@pytest.mark.parametrize("directory", ["logs/current", "spool/zeek"])
def test_header_only_log_is_found_in_zeekctl_archive(zeekctl_host, tmp_path, directory):
    host = zeekctl_host
    host.log.write_bytes(ZEEK_HEADER % 1)
    host.poll_log()
    content = ZEEK_HEADER % 1 + b"1\tC1\t::1\t80\n"
    write_rotated_file(tmp_path / "logs/2026-03-01/conn.13:00:00-14:00:00-logger-1.log.gz", content)
    host.log.write_bytes(ZEEK_HEADER % 2)
    host.log = tmp_path / directory / "conn.log"
    assert host.poll_log() == host.poll_log() == content
    assert host.gaps == []


def test_header_only_log_that_disappears_is_a_gap(zeekctl_host):
    zeekctl_host.log.write_bytes(ZEEK_HEADER % 1)
    zeekctl_host.poll_log()
    zeekctl_host.log.write_bytes(ZEEK_HEADER % 2)
    assert zeekctl_host.poll_log() == zeekctl_host.poll_log() == b""
    assert len(zeekctl_host.gaps) == 1


def test_adding_archive_pattern_fills_the_gap_without_shipping_history(zeekctl_host, tmp_path):
    host, archive = zeekctl_host, tmp_path / "archive"
    write_rotated_file(archive / "old.gz", format_lines(80, 85))
    wait_for_clock_tick()
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    write_rotated_file(archive / "first.gz", format_lines(0, 9))
    write_rotated_file(archive / "second.gz", format_lines(9, 12))
    host.log.write_bytes(format_lines(12, 15))
    assert host.poll_log() == format_lines(0, 5) + format_lines(12, 15)
    host.archive_pattern = archive / "*.gz"
    assert host.poll_log() == format_lines(0, 5) + format_lines(12, 15) + format_lines(5, 12)
    assert len(host.gaps) == 1


def test_deleted_rotation_is_a_gap_even_if_later_rotations_exist(zeekctl_host):
    host = zeekctl_host
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    write_rotated_file(host.get_sibling_path("conn.log.1.gz"), format_lines(9, 12))
    host.log.write_bytes(format_lines(12, 15))
    assert host.poll_log() == host.poll_log() == format_lines(0, 5) + format_lines(9, 15)
    assert len(host.gaps) == 1


def test_unsupported_compression_is_a_gap_and_is_not_shipped(host):
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    lz4_frame = b"\x04\x22\x4d\x18\n" + format_lines(5, 9)
    write_rotated_file(host.get_sibling_path("conn.log.1.lz4"), lz4_frame, bytes)
    assert host.poll_log() == host.poll_log() == format_lines(0, 5)
    assert len({gap.id for gap in host.gaps}) == 1


def test_complete_lines_of_a_truncated_archive_are_shipped(host):
    host.poll_log()
    content = gzip.compress(format_lines(0, 9), compresslevel=0)[:-20]
    write_rotated_file(host.get_sibling_path("conn.log.1.gz"), content, bytes)
    append_bytes(host.log, format_lines(9, 12))
    assert host.poll_log() == host.poll_log() == format_lines(0, 8) + format_lines(9, 12)


def test_evicted_files_are_not_shipped_again(host):
    host.max_tracked_files = 3
    for index in range(8):
        wait_for_clock_tick()
        append_bytes(host.log, format_lines(index, index + 1))
        assert host.poll_log() == format_lines(0, index + 1)
        host.log.rename(host.get_sibling_path(f"conn.log.{index}"))
    assert len(host.follower.state.positions) == 3
    assert host.gaps == []


@pytest.mark.skipif(not LOGROTATE_PATH, reason="logrotate is not installed")
@pytest.mark.parametrize("initial_line_count", [0, 5])
@pytest.mark.parametrize("deleted_number", [None, 1, 2])
def test_missing_rotation_number_is_one_gap(tmp_path, initial_line_count, deleted_number):
    config = tmp_path / "logrotate.conf"
    with closing(SimulatedHost(tmp_path, restart_on_poll=True)) as host:
        config.write_text(f"{host.log} {{\nrotate 9\ncreate\ncompress\n}}\n")
        config.chmod(0o600)
        append_bytes(host.log, format_lines(0, initial_line_count))
        host.poll_log()
        lines_by_number = {3: format_lines(5, 10), 2: format_lines(10, 15), 1: format_lines(15, 20)}
        for lines in lines_by_number.values():
            append_bytes(host.log, lines)
            subprocess.run([LOGROTATE_PATH, "-f", "-s", tmp_path / "status", config], check=True)
        if deleted_number:
            host.get_sibling_path(f"conn.log.{deleted_number}.gz").unlink()
            del lines_by_number[deleted_number]
        expected = format_lines(0, initial_line_count) + b"".join(lines_by_number.values())
        assert host.poll_log() == host.poll_log() == expected
        append_bytes(host.log, format_lines(20, 25))
        assert host.poll_log() == expected + format_lines(20, 25)
        assert len(host.gaps) == (1 if deleted_number else 0)


def test_missing_number_of_a_shipped_or_ignored_file_is_not_a_gap(host):
    host.get_sibling_path("conn.log.7").write_bytes(format_lines(90, 95))
    append_bytes(host.log, format_lines(0, 5))
    host.poll_log()
    newest_path = host.log.rename(host.get_sibling_path("conn.log.1"))
    append_bytes(host.log, format_lines(5, 10))
    host.poll_log()
    newest_path.rename(host.get_sibling_path("conn.log.2"))
    host.log.rename(newest_path)
    append_bytes(host.log, format_lines(10, 15))
    host.poll_log()
    newest_path.unlink()
    host.start_follower()
    assert (host.poll_log(), host.gaps) == (format_lines(0, 15), [])
