"""Scores a user's commands, either without side effects or as a stream that learns and alerts."""

import hashlib
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Self

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from picket.app.alerts.store import record_masquerade_alert
from picket.app.db.database import Database
from picket.app.db.tables import ObservedRequestRow, ScoredBlockRow, UserStateRow, get_utc_now
from picket.app.errors import ConflictError
from picket.app.profiles.cache import ProfileCache, ServedProfile, load_profile
from picket.app.profiles.store import (
    MAX_LOG_BLOCKS,
    USERS,
    LearnedLog,
    UserVersion,
    increment_revision,
    load_user_version,
    lock_user_state,
    read_learned_log,
    write_learned_log,
)
from picket.app.schemas.users import (
    MAX_COMMAND_COUNT,
    BlockRequest,
    BlockVerdict,
    CommandsRequest,
    ObserveRequest,
    ObserveResponse,
)
from picket.training.commands.metadata import get_common_source
from picket.training.commands.parser import extract_command_names
from picket.training.commands.redaction import NameHasher, redact_names
from picket.training.core.errors import InputError, LimitError
from picket.training.core.stored import decode_stored, encode_stored
from picket.training.masquerade.options import BLOCK_LENGTH
from picket.training.masquerade.scorer import (
    BlockScore,
    CarryOverState,
    ProfileScorer,
    observe_block,
)


@dataclass(frozen=True)
class RetentionLimits:
    """The number of rows of each type that are retained for one user."""

    max_verdicts: int = MAX_COMMAND_COUNT // BLOCK_LENGTH
    """The most blocks that one request can complete, so that a retry gets all of its verdicts."""
    max_requests: int = 1000
    max_learned_blocks: int = MAX_LOG_BLOCKS


DEFAULT_RETENTION = RetentionLimits()


@dataclass(frozen=True)
class ObserveOutcome:
    """The `response` to a request, and whether it was replayed from an earlier request."""

    response: ObserveResponse
    is_retry: bool


@dataclass(frozen=True)
class RequestFingerprint:
    """The digests of a request's idempotency key and commands, which identify a retry."""

    id_digest: str
    commands_digest: str

    @classmethod
    def from_request(cls, request_id: str, lines: list[str], hash_name: NameHasher) -> Self:
        # Flags are removed, so that a retry also matches after another version has become live.
        hashed_names = map(hash_name, extract_command_names(lines))
        return cls(_compute_digest(request_id), _compute_digest(" ".join(hashed_names)))


def score_block(profile: ServedProfile, request: BlockRequest) -> BlockScore:
    """Score `BLOCK_LENGTH` commands or command lines, without side effects.

    If pipelines expand the lines to more commands, every command is scored in some window of
    `BLOCK_LENGTH`, and the result with the highest score is returned.
    """
    commands = _extract_profile_commands(profile, request, request.commands)
    line_count, command_count = len(request.commands), len(commands)
    if command_count == BLOCK_LENGTH:
        return profile.scorer.score_block(commands)
    if line_count != BLOCK_LENGTH or command_count < BLOCK_LENGTH:
        raise InputError(
            f"the block has {command_count} commands in {line_count} lines; expected "
            f"{BLOCK_LENGTH}. Send any other number to /masquerade/{profile.user}/observe",
            code="invalid_block_length",
            command_count=command_count,
            line_count=line_count,
        )
    last_start = command_count - BLOCK_LENGTH
    starts = [*range(0, last_start, BLOCK_LENGTH), last_start]
    windows = (commands[start : start + BLOCK_LENGTH] for start in starts)
    return max(map(profile.scorer.score_block, windows), key=attrgetter("score"))


def _extract_profile_commands(
    profile: ServedProfile, request: CommandsRequest, lines: list[str]
) -> list[str]:
    """Return the command names in `lines`, with flag names if the profile uses them.

    Raises:
        ConflictError: The request's `source` or `flags` is incompatible with the profile.
    """
    # Shippers of earlier releases look for the quoted user name in these messages.
    user, source = profile.user, request.source
    if source != "plain" and get_common_source({source, profile.source}) is None:
        raise ConflictError(
            f"user {user!r} was enrolled on {profile.source} commands, but the request's source "
            f"is {source}, which records different commands; enrol the user on {source} commands",
            code="source_mismatch",
            user=user,
        )
    if profile.flags and request.flags is False:
        raise ConflictError(
            f"user {user!r} was enrolled with flags, but the request has flags=false; "
            "send the commands with --flags",
            code="flags_required",
            user=user,
        )
    return extract_command_names(lines, flags=profile.flags)


def _extract_new_commands(profile: ServedProfile, request: ObserveRequest) -> list[str]:
    """Return the request's command names, excluding audit events in `profile.event_range`."""
    for field in ("argv0_commands", "event_ids"):
        if (values := getattr(request, field)) is not None and len(values) != len(request.commands):
            raise InputError(
                f"{field} has {len(values)} items, but commands has {len(request.commands)}",
                code="length_mismatch",
                field=field,
            )
    lines = request.commands
    if profile.uses_argv0 and request.argv0_commands:
        lines = request.argv0_commands
    if profile.event_range and request.event_ids:
        first, last = profile.event_range
        events = zip(lines, request.event_ids, strict=True)
        lines = [line for line, event_id in events if not first <= event_id <= last]
    return _extract_profile_commands(profile, request, lines)


def describe_verdict(profile: ServedProfile, verdict: BlockScore) -> BlockVerdict:
    """Return the response model for `verdict`."""
    return BlockVerdict.model_validate(build_verdict_fields(profile, verdict))


def build_verdict_fields(profile: ServedProfile, verdict: BlockScore) -> dict[str, object]:
    """Return the fields of a `BlockVerdict`, for the fast path that skips validation."""
    return {
        "user": profile.user,
        "version": profile.version,
        "learned": profile.learned_block_count,
        "method": profile.method,
        "masquerade": verdict.masquerade,
        "score": verdict.score,
        "threshold": verdict.threshold,
        "reasons": verdict.reasons,
    }


def observe_commands(
    database: Database,
    profiles: ProfileCache,
    user: str,
    request: ObserveRequest,
    limits: RetentionLimits = DEFAULT_RETENTION,
) -> ObserveOutcome:
    """Append commands to the user's stream, and score each block that they complete.

    Verdicts, learned blocks, alerts and the idempotency record are committed in one transaction.
    A request that repeats an earlier `id` gets the earlier response and changes nothing.
    """
    # Parsing precedes the transaction, so that it does not block other writers.
    profile = profiles.get_profile(user)
    commands = _extract_new_commands(profile, request)
    if len(commands) > MAX_COMMAND_COUNT:
        raise LimitError(
            f"the request has {len(commands):,} commands; the limit is {MAX_COMMAND_COUNT:,}",
            code="too_many_commands",
        )
    fingerprint = None
    if request.id:
        # Shippers of earlier releases sent the `argv[0]` names, and may have been upgraded since.
        lines = request.argv0_commands or request.commands
        fingerprint = RequestFingerprint.from_request(request.id, lines, profile.hash_name)
    with database.begin_write() as session:
        state = lock_user_state(session, user)
        if fingerprint and (response := _find_stored_response(session, state, fingerprint)):
            return ObserveOutcome(response, is_retry=True)
        if profile.revision != state.revision:
            profile = load_profile(session, user)
            commands = _extract_new_commands(profile, request)
        stream = _CommandStream(session, state, profile, limits)
        response = stream.append_commands(commands, is_user_input=request.source != "auditd")
        if fingerprint:
            _store_request(session, state, fingerprint, response, limits.max_requests)
        profile = stream.store_learned_blocks()
    profiles.put_if_current(profile, profile.revision)
    return ObserveOutcome(response, is_retry=False)


class _CommandStream:
    """Updates one user's locked stream state within a transaction."""

    def __init__(
        self, session: Session, state: UserStateRow, profile: ServedProfile, limits: RetentionLimits
    ) -> None:
        self._session = session
        self._state = state
        self._profile = profile
        self._limits = limits
        self._last_stored_number = profile.learned_block_count
        # Loaded when the first block is learned.
        self._version: UserVersion | None = None
        self._log = LearnedLog([], 0)

    def append_commands(self, commands: list[str], *, is_user_input: bool) -> ObserveResponse:
        """Redact the commands, score the complete blocks, and store the remainder as pending."""
        state, profile = self._state, self._profile
        commands = state.pending + redact_names(
            commands,
            profile.hash_name,
            is_user_input=is_user_input,
            executed_names=profile.executed_names,
        )
        starts = range(0, len(commands) + 1, BLOCK_LENGTH)
        blocks = [commands[start : start + BLOCK_LENGTH] for start in starts]
        # The last block is always incomplete, and may be empty.
        state.pending, state.observed_at = blocks.pop(), get_utc_now()
        verdicts = self._observe_blocks(blocks) if blocks else []
        return ObserveResponse(blocks=verdicts, pending=len(state.pending))

    def store_learned_blocks(self) -> ServedProfile:
        """Store any newly learned blocks, and return the profile that applies after the commit."""
        if self._version is None:
            return self._profile
        session = self._session
        row = USERS.get_version(session, self._profile.user)
        write_learned_log(session, row, self._log, last_stored_number=self._last_stored_number)
        increment_revision(session, [self._state])
        return replace(self._profile, revision=self._state.revision)

    def _observe_blocks(self, blocks: list[list[str]]) -> list[BlockVerdict]:
        state, verdicts = self._state, []
        carry_over = decode_stored(state.carried, CarryOverState)
        for block in blocks:
            result = observe_block(self._profile.scorer, carry_over, block)
            carry_over = result.carry_over
            verdicts.append(self._record_verdict(result.verdict))
            if result.blocks_to_learn:
                self._learn_blocks(result.blocks_to_learn)
        state.carried = encode_stored(carry_over)
        if state.blocks > self._limits.max_verdicts:
            self._session.execute(
                delete(ScoredBlockRow)
                .filter_by(model_id=state.model_id)
                .where(ScoredBlockRow.number <= state.blocks - self._limits.max_verdicts)
            )
        return verdicts

    def _learn_blocks(self, blocks: tuple[tuple[str, ...], ...]) -> None:
        profile = self._profile
        if self._version is None:
            row = USERS.get_version(self._session, profile.user)
            self._version = load_user_version(profile.user, row)
            self._log = read_learned_log(self._session, row)
        self._log = self._log.append_blocks(blocks, self._limits.max_learned_blocks)
        scorer = ProfileScorer(self._version.profile, self._log.blocks, profile.hash_name)
        self._profile = replace(profile, learned_block_count=self._log.last_number, scorer=scorer)

    def _record_verdict(self, verdict: BlockScore) -> BlockVerdict:
        state, response = self._state, describe_verdict(self._profile, verdict)
        state.blocks += 1
        document = response.model_dump()
        self._session.add(
            ScoredBlockRow(model_id=state.model_id, number=state.blocks, verdict=document)
        )
        if verdict.masquerade:
            record_masquerade_alert(
                self._session,
                response.user,
                version=response.version,
                score=verdict.score,
                threshold=verdict.threshold,
                reasons=verdict.reasons,
            )
        return response


def _find_stored_response(
    session: Session, state: UserStateRow, fingerprint: RequestFingerprint
) -> ObserveResponse | None:
    row = session.get(ObservedRequestRow, (state.model_id, fingerprint.id_digest))
    if row is None:
        return None
    if row.commands_digest != fingerprint.commands_digest:
        raise ConflictError(
            "the request's id was already used with different commands; no command was recorded",
            code="request_id_reused",
        )
    documents = session.scalars(
        select(ScoredBlockRow.verdict)
        .filter_by(model_id=state.model_id)
        .where(ScoredBlockRow.number > row.blocks_before, ScoredBlockRow.number <= row.blocks_after)
        .order_by(ScoredBlockRow.number)
    )
    verdicts = list(map(BlockVerdict.model_validate, documents))
    return ObserveResponse(blocks=verdicts, pending=row.pending)


def _store_request(
    session: Session,
    state: UserStateRow,
    fingerprint: RequestFingerprint,
    response: ObserveResponse,
    max_requests: int,
) -> None:
    state.requests += 1
    session.execute(
        delete(ObservedRequestRow)
        .filter_by(model_id=state.model_id)
        .where(ObservedRequestRow.number <= state.requests - max_requests)
    )
    session.add(
        ObservedRequestRow(
            model_id=state.model_id,
            id_digest=fingerprint.id_digest,
            number=state.requests,
            commands_digest=fingerprint.commands_digest,
            blocks_before=state.blocks - len(response.blocks),
            blocks_after=state.blocks,
            pending=response.pending,
        )
    )


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
