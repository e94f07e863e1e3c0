"""Masquerade routes: throughput, memory per user, and the effects of flags and key changes."""

import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import httpx
from sklearn.metrics import roc_auc_score

from benchmarks.harness import Harness, Measurement, get_peer_executable
from picket.app.db.database import Database
from picket.app.profiles.enrolment import (
    FittedProfiles,
    fit_profiles,
    redact_history,
    store_profiles,
)
from picket.training.commands.histories import Histories, read_history_files
from picket.training.commands.redaction import make_name_hasher
from picket.training.masquerade.enrolment import enrol_histories
from picket.training.masquerade.options import BLOCK_LENGTH, EnrolOptions
from picket.training.masquerade.scorer import ProfileScorer

PEER = "FastAPI + OneClassSVM"
USER = "User7"
ENROLMENT_COMMAND_COUNT = 5000
PURDUE_ENROLMENT_COMMAND_COUNT = 2000
ACCOUNTS_OF_ONE_PERSON = {"USER0", "USER1"}


def run_benchmarks(harness: Harness) -> Iterator[Measurement]:
    schonlau = read_history_files(sorted((harness.data_directory / "schonlau").glob("User*")))
    with closing(Database(harness.database_url)) as database:
        fitted = fit_profiles(
            database, schonlau, EnrolOptions(), max_commands=ENROLMENT_COMMAND_COUNT
        )
        with database.begin_write() as session:
            store_profiles(session, fitted, actor="bench")
        yield from _measure_throughput(
            harness, _split_into_blocks(schonlau[USER].commands[ENROLMENT_COMMAND_COUNT:])
        )
        yield _measure_memory(harness, database, fitted, schonlau[USER].commands[:BLOCK_LENGTH])
    yield _measure_flags_effect(harness)
    yield _measure_hash_key_effect(harness, schonlau)


def _measure_throughput(harness: Harness, blocks: list[list[str]]) -> Iterator[Measurement]:
    name_bodies = [_encode_body(block) for block in blocks]
    argument_bodies = [
        _encode_body([f"{name} -l src/{index}.c" for index, name in enumerate(block)])
        for block in blocks
    ]
    quoted_bodies = [
        _encode_body([f"{name} 'a b' > {index}" for index, name in enumerate(block)])
        for block in blocks
    ]
    peer_command = [get_peer_executable("uvicorn"), "fastapi_masquerade:app", "--port", "{port}"]
    env = {"SCHONLAU": str(harness.data_directory.resolve() / "schonlau")}
    with harness.start_server(
        [*peer_command, "--no-access-log"], "/openapi.json", env=env
    ) as server:
        peer_rate = harness.run_load(
            f"{server.url}/masquerade/{USER}", name_bodies
        ).requests_per_second
    headers = harness.create_auth_headers()
    with harness.start_picket_server("--no-job-worker") as server:
        url = f"{server.url}/masquerade/{USER}"

        def measure_rate(target_url: str, bodies: list[bytes]) -> float:
            return harness.run_load(target_url, bodies, headers).requests_per_second

        yield Measurement(
            "`/masquerade/{user}`, 100 names",
            measure_rate(url, name_bodies),
            "requests/s",
            PEER,
            peer_rate,
            target_ratio=5,
            peak_mb=server.measure_memory_mb(),
            note="With a key, metrics and reasons; the peer has none of them.",
        )
        yield Measurement(
            "`/masquerade/{user}`, 100 lines with arguments",
            measure_rate(url, argument_bodies),
            "requests/s",
        )
        yield Measurement(
            "`/masquerade/{user}`, 100 lines that need the shell parser",
            measure_rate(url, quoted_bodies),
            "requests/s",
        )
        observe_url = f"{url}/observe"
        single_command_bodies = [_encode_body([name]) for block in blocks for name in block]
        note = "Committed to disk before each response."
        yield Measurement(
            "`observe`, one command",
            measure_rate(observe_url, single_command_bodies),
            "requests/s",
            note=note,
        )
        yield Measurement(
            "`observe`, 100 commands",
            measure_rate(observe_url, name_bodies),
            "requests/s",
            note=note,
        )


def _measure_memory(
    harness: Harness, database: Database, fitted: FittedProfiles, block: list[str]
) -> Measurement:
    """Measure memory with copies of Schonlau's profiles, which the server caches separately."""
    user_count, versions = 200 if harness.quick else 10_000, list(fitted.versions.values())
    copies = {
        f"copy{index}": versions[index % len(versions)]
        for index in range(user_count - len(versions))
    }
    with database.begin_write() as session:
        store_profiles(session, replace(fitted, versions=copies), actor="bench")
    headers = harness.create_auth_headers()
    with (
        harness.start_picket_server("--no-job-worker") as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=60) as client,
    ):
        for user in [*fitted.versions, *copies]:
            client.post(f"/masquerade/{user}", json={"commands": block}).raise_for_status()
        memory_mb = server.measure_memory_mb()
    name = f"Server memory with {user_count:,} users, each scored"
    return Measurement(name, memory_mb, "MB", better="lower", target=1000)


def _measure_flags_effect(harness: Harness) -> Measurement:
    def compute_mean_roc_area(flags: bool) -> float:
        histories = read_history_files([harness.data_directory / "purdue"], flags=flags)
        scorers = _build_scorers(histories, PURDUE_ENROLMENT_COMMAND_COUNT, b"key")
        test_blocks = {
            user: _split_into_blocks(history.commands[PURDUE_ENROLMENT_COMMAND_COUNT:])
            for user, history in histories.items()
        }
        areas = []
        for user, scorer in scorers.items():
            own_accounts = ACCOUNTS_OF_ONE_PERSON if user in ACCOUNTS_OF_ONE_PERSON else {user}
            other_blocks = [
                block for other in test_blocks.keys() - own_accounts for block in test_blocks[other]
            ]
            scores = [scorer.score_block(block).score for block in test_blocks[user] + other_blocks]
            areas.append(
                roc_auc_score([0] * len(test_blocks[user]) + [1] * len(other_blocks), scores)
            )
        return statistics.mean(areas)

    return Measurement(
        "Purdue, mean ROC area with `--flags`",
        compute_mean_roc_area(True),
        "",
        "names alone",
        compute_mean_roc_area(False),
        note="Enrolled on 2,000 commands; other people's later blocks are the masquerades.",
    )


def _measure_hash_key_effect(harness: Harness, histories: Histories) -> Measurement:
    summary = (
        (harness.data_directory / "schonlau" / "masquerade_summary.txt").read_text().splitlines()
    )
    labels = [row.split() for row in summary]

    def compute_false_alarm_percent(hash_key: bytes) -> float:
        return 100 * statistics.mean(
            scorer.score_block(block).masquerade
            for user, scorer in _build_scorers(histories, ENROLMENT_COMMAND_COUNT, hash_key).items()
            for row, block in zip(
                labels,
                _split_into_blocks(histories[user].commands[ENROLMENT_COMMAND_COUNT:]),
                strict=True,
            )
            if row[int(user.removeprefix("User")) - 1] == "0"
        )

    return Measurement(
        "Schonlau, false alarms after import into another registry",
        compute_false_alarm_percent(b"another key"),
        "%",
        "the original registry",
        compute_false_alarm_percent(b"key"),
        better="lower",
        note="No learning. Hashed names do not match under another key.",
    )


def _build_scorers(
    histories: Histories, command_count: int, scoring_key: bytes
) -> dict[str, ProfileScorer]:
    hash_name = make_name_hasher(b"key")
    stored = {
        user: redact_history(
            replace(history, commands=history.commands[:command_count]), hash_name
        ).commands
        for user, history in histories.items()
    }
    profiles = enrol_histories(stored, hash_name=hash_name)
    return {
        user: ProfileScorer(profile, (), make_name_hasher(scoring_key))
        for user, profile in profiles.items()
    }


def _split_into_blocks(commands: list[str]) -> list[list[str]]:
    starts = range(0, len(commands) - BLOCK_LENGTH + 1, BLOCK_LENGTH)
    return [commands[index : index + BLOCK_LENGTH] for index in starts]


def _encode_body(commands: Sequence[str]) -> bytes:
    return json.dumps({"commands": commands}).encode()
