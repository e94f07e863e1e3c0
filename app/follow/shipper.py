"""Sends log batches to the server, and retries them while the server is unavailable."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count

from picket.app.client import Client
from picket.app.errors import ApiError, UnavailableError, get_http_status
from picket.app.follow.follower import LogBatch, LogFollower, LogGap
from picket.app.follow.state import FollowState
from picket.training.commands.auditd import AuditReader, Execution
from picket.training.sensors.zeek import extract_zeek_header

COMMAND_BATCH_SIZE = 500
MAX_REPORTED_LINE_ERRORS = 5
POLL_INTERVAL_SECONDS = 0.5
MAX_BACKOFF_POLLS = 20
RETRYABLE_STATUS_CODES = (408, 429)
"""Retried in addition to the 5xx status codes."""
USER_ERROR_STATUS_CODES = (403, 404, 409)
SMALL_BATCH_BYTES = 2**16
SMALL_BATCH_INTERVAL_SECONDS = 120
SMALL_BATCH_BURST = 60

_OPEN_CONNECTION_LOG = re.compile("open_conn|conn_long")


@dataclass
class Shipper:
    """Sends connection logs to `/ingest`, and the command names in audit logs to `/observe`.

    Attributes:
        sensor, model: The parameters of `/ingest`.
        host, flags: The parameters of the `AuditReader`.
        totals: Counts of shipped and skipped records, keyed by display label.
    """

    client: Client
    sensor: str
    model: str | None
    host: str
    flags: bool
    print_diagnostic: Callable[[str], None]
    totals: Counter[str] = field(default_factory=Counter)
    _skipped_users: set[str] = field(default_factory=set)

    def ship_update(self, update: LogBatch | LogGap, state: FollowState) -> None:
        """Send a batch or a gap. `state` changes only after the server has acknowledged it."""
        if isinstance(update, LogGap):
            self._report_gap(update)
        elif state.kind == "audit":
            self._ship_commands(update, state)
        else:
            self._ship_connections(update, state)

    def _report_gap(self, gap: LogGap) -> None:
        try:
            self.client.alerts.report_gap(
                gap.id, sensor=self.sensor, log=str(gap.path), cause=gap.cause, since=gap.since
            )
        except ApiError as error:
            # A server without the route, or a key for another sensor, must not stop shipping.
            if error.status not in (403, 404, 405):
                raise
            self.print_diagnostic(f"The server did not record the following gap: {error}")
        self.print_diagnostic(f"Lines of {gap.path} may be missing. {gap.cause}")
        self.totals["Gaps"] += 1

    def _ship_connections(self, batch: LogBatch, state: FollowState) -> None:
        stored_header = state.header.encode("latin-1")
        # Every batch includes a header, so that logs with different columns can share a sensor.
        header = b"" if batch.lines.startswith((b"{", b"#separator")) else stored_header
        # Without `_path`, a JSON row of an open connection is parsed as a closed connection.
        if batch.lines.startswith(b"{") and (match := _OPEN_CONNECTION_LOG.search(batch.path.name)):
            header = f"#path\t{match[0]}\n".encode()
        response = self.client.alerts.ingest_lines(
            header + batch.lines, sensor=self.sensor, model=self.model, id=batch.id
        )
        state.header = extract_zeek_header(stored_header + batch.lines).decode("latin-1")
        self.totals["Shipped connections"] += response.accepted
        self.totals["Shipped protocol events"] += response.events
        self.totals["Repeated connections"] += response.repeated
        self.totals["Malformed lines"] += response.rejected
        self.totals["Skipped events"] += response.skipped
        for error in response.errors[:MAX_REPORTED_LINE_ERRORS]:
            line_number = batch.preceding_line_count + error.line - header.count(b"\n")
            self.print_diagnostic(f"{batch.path}, line {line_number}: {error.cause}")

    def _ship_commands(self, batch: LogBatch, state: FollowState) -> None:
        reader = AuditReader(self.host, flags=self.flags, state=deepcopy(state.audit))
        executions_by_user = defaultdict(list)
        for execution in filter(None, map(reader.parse_line, batch.lines.split(b"\n"))):
            executions_by_user[execution.user].append(execution)
        batch_totals: Counter[str] = Counter()
        for executions in executions_by_user.values():
            for start in range(0, len(executions), COMMAND_BATCH_SIZE):
                chunk = executions[start : start + COMMAND_BATCH_SIZE]
                is_accepted = self._send_commands(chunk, f"{batch.id}-{start}")
                label = "Shipped commands" if is_accepted else "Commands of skipped users"
                batch_totals[label] += len(chunk)
        unattributed_execution_count = (
            reader.state.unattributed_execution_count - state.audit.unattributed_execution_count
        )
        batch_totals["Skipped commands with no login user"] = unattributed_execution_count
        batch_totals["Malformed lines"] = reader.malformed_line_count
        self.totals.update(batch_totals)
        for batch_line_number in reader.malformed_line_numbers:
            line_number = batch.preceding_line_count + batch_line_number
            self.print_diagnostic(f"{batch.path}, line {line_number}: malformed audit record")
        state.audit = reader.state

    def _send_commands(self, executions: Sequence[Execution], request_id: str) -> bool:
        """Send one user's commands. Return False if the server rejects only this user.

        A user who was enrolled from a log without login names is stored under `numeric_user`.
        """
        login_user, errors = executions[0].user, []
        event_ids = [execution.event_id for execution in executions if execution.event_id]
        for user in dict.fromkeys((login_user, executions[0].numeric_user)):
            try:
                self.client.users.observe_commands(
                    user,
                    [execution.command for execution in executions],
                    id=request_id,
                    source="auditd",
                    flags=self.flags,
                    event_ids=event_ids if len(event_ids) == len(executions) else None,
                    argv0_commands=[execution.argv0_command for execution in executions],
                )
            except ApiError as error:
                # Skipping other errors, such as a wrong key or URL, would lose all users' commands.
                if not _is_user_error(error, user):
                    raise
                errors.append(error)
                if error.status == 409:  # The profile exists, but has another source or flags.
                    break
            else:
                return True
        if login_user not in self._skipped_users:
            self._skipped_users.add(login_user)
            self.print_diagnostic(f"Skipping the commands of {login_user}: {errors[0]}")
        return False


def _is_user_error(error: ApiError, user: str) -> bool:
    """Return whether `error` is specific to `user`, for example because they are not enrolled."""
    if error.status not in USER_ERROR_STATUS_CODES:
        return False
    if error.code == ApiError.code:
        # Servers of earlier releases send no code or details, but quote the user in the message.
        return repr(user) in str(error)
    return error.details.get("user") == user


class SmallBatchLimiter:
    """A token bucket that limits the rate of batches below `SMALL_BATCH_BYTES`.

    Each request, regardless of its size, causes a server commit and a local checkpoint. A new line
    in an idle log is sent immediately. A log that grows slowly is sent in one batch per interval.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_time = clock()
        """The time at which the bucket is full again."""

    def get_min_batch_bytes(self) -> int:
        used_tokens = (self._full_time - self._clock()) / SMALL_BATCH_INTERVAL_SECONDS
        return SMALL_BATCH_BYTES if used_tokens > SMALL_BATCH_BURST - 1 else 0

    def record_batch(self, size: int) -> None:
        if size < SMALL_BATCH_BYTES:
            self._full_time = max(self._full_time, self._clock()) + SMALL_BATCH_INTERVAL_SECONDS


def ship_logs(followers: Sequence[LogFollower], shipper: Shipper, *, once: bool) -> None:
    """Poll the logs and ship new lines until interrupted.

    If `once`, return at the end of the logs, and raise server errors instead of retrying.
    """
    limiter = SmallBatchLimiter()
    while True:
        min_bytes = limiter.get_min_batch_bytes()
        # Round-robin, so that one log's backlog does not delay the other logs.
        iterators = {follower: follower.iter_updates(min_bytes) for follower in followers}
        while iterators:
            for follower, updates in list(iterators.items()):
                if (update := next(updates, None)) is None:
                    del iterators[follower]
                elif once:
                    shipper.ship_update(update, follower.state)
                else:
                    _ship_with_retry(shipper, update, follower.state, followers)
                    if isinstance(update, LogBatch) and not min_bytes:
                        limiter.record_batch(len(update.lines))
        if once:
            return
        time.sleep(POLL_INTERVAL_SECONDS)


def _ship_with_retry(
    shipper: Shipper,
    update: LogBatch | LogGap,
    state: FollowState,
    followers: Sequence[LogFollower],
) -> None:
    """Send `update`, retrying transient errors indefinitely with linear backoff."""
    for attempt in count():
        try:
            shipper.ship_update(update, state)
        except (ApiError, UnavailableError) as error:
            status = get_http_status(error)
            if status < 500 and status not in RETRYABLE_STATUS_CODES:
                raise
            if attempt == 0:
                shipper.print_diagnostic(f"Waiting for the server: {error}")
            for _ in range(min(attempt + 1, MAX_BACKOFF_POLLS)):
                time.sleep(POLL_INTERVAL_SECONDS)
                # An open file stays readable if it is rotated and deleted during the outage.
                for follower in followers:
                    follower.log.open_active_file()
        else:
            if attempt > 0:
                shipper.print_diagnostic("The server is available again.")
            return
