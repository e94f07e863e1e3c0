"""The long-running commands: `picket demo`, `serve`, `worker` and `follow`."""

import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import chain, permutations
from pathlib import Path
from typing import Annotated
lazy import json
lazy import logging
lazy import socket
lazy import ssl
lazy import tempfile
lazy import threading

import typer
lazy from platformdirs import user_state_path

from picket.app.cli.backend import Backend, open_local_database
from picket.app.cli.options import CommandGroup, OptionalModelOption, SensorOption
from picket.app.cli.output import print_diagnostic, print_result, show_progress
from picket.app.schemas.access import Caller, Scope
from picket.app.schemas.constants import validate_name
from picket.training.core.errors import InputError
lazy from picket.app.api.middleware.authentication import LoopbackAuthenticator
lazy from picket.app.api.server import run_server, run_server_on_socket
lazy from picket.app.auth import NO_KEYS_MESSAGE, list_keys
lazy from picket.app.core.logs import configure_logging
lazy from picket.app.core.settings import Settings, load_settings
lazy from picket.app.demo import DEMO_ACTOR, seed_demo_registry
lazy from picket.app.follow.files import RotatingLog, is_rotation_of, list_log_paths
lazy from picket.app.follow.follower import LogFollower
lazy from picket.app.follow.shipper import Shipper, ship_logs
lazy from picket.app.follow.state import StateFile
lazy from picket.app.jobs.worker import run_background_worker, run_worker
lazy from picket.app.runtime import Runtime
lazy from picket.training.data.schema import KDD_SCHEMA, build_example_record

LOOPBACK_ADDRESS = "127.0.0.1"
NO_NEW_LINES_MESSAGE = (
    "No new lines were sent. To resend a log from its start, for example to another server, "
    "model or sensor, pass a new --state directory."
)

commands = CommandGroup()

PortOption = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]


@commands.command("demo")
def run_demo(
    data_directory: Annotated[
        Path | None,
        typer.Option(
            "--data", exists=True, file_okay=False, help="The output of `picket datasets fetch`."
        ),
    ] = None,
    port: PortOption = 8000,
) -> None:
    """Train on sample data and serve it on loopback, with no key and a temporary registry."""
    with (
        _bind_socket(LOOPBACK_ADDRESS, port) as listener,
        _stop_gracefully_on_signals(),
        tempfile.TemporaryDirectory(prefix="picket-") as directory,
    ):
        # The environment is ignored, so that synthetic alerts cannot reach a real webhook.
        settings = Settings.model_construct(database_url=f"sqlite:///{directory}/demo.db")
        runtime = Runtime(settings)
        with show_progress() as progress:
            seed_demo_registry(runtime, data_directory, progress)
        listener.listen()
        _print_demo_instructions(f"http://{LOOPBACK_ADDRESS}:{port}", data_directory)
        authenticator = LoopbackAuthenticator(Caller(DEMO_ACTOR, Scope.ADMIN))
        with run_background_worker(settings):
            run_server_on_socket(listener, runtime, authenticator)


def _print_demo_instructions(url: str, data_directory: Path | None) -> None:
    source = f"the data in {data_directory}" if data_directory else "synthetic sample data"
    record = list(build_example_record(KDD_SCHEMA).values())
    body = json.dumps({"records": [record]}, separators=(",", ":"))
    print_result(
        f"The demo is running on {source}.\n"
        f"Console:  {url}/\n"
        f"API docs: {url}/docs\n"
        "Score a record:\n"
        f"curl '{url}/classify?explain=true' -H 'Content-Type: application/json' -d '{body}'\n"
        "Press Ctrl-C to stop."
    )
    sys.stdout.flush()


@commands.command("serve")
def serve_api(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK_ADDRESS,
    port: PortOption = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of server processes.")] = 1,
    job_worker: Annotated[bool, typer.Option(help="Also run a job worker.")] = True,
    tls_cert: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="The certificate's PEM private key."),
    ] = None,
) -> None:
    """Serve the API and the console. Every caller needs an API key."""
    if tls_key and not tls_cert:
        raise InputError("--tls-key requires --tls-cert", code="conflicting_options")
    if tls_cert:
        _validate_certificate(tls_cert, tls_key)
    _bind_socket(host, port).close()  # Report a port in use before the slow start-up.
    with _stop_gracefully_on_signals():
        configure_logging()
        with open_local_database() as database, database.begin_read() as session:
            if not list_keys(session):
                logging.getLogger("app.cli.serve").warning(NO_KEYS_MESSAGE)
        with run_background_worker(load_settings()) if job_worker else nullcontext():
            run_server(host, port, workers, tls_cert, tls_key)


def _validate_certificate(certificate: Path, private_key: Path | None) -> None:
    """Reject an invalid certificate, for which uvicorn would restart its workers indefinitely."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, private_key)
    except ssl.SSLError as error:
        location = f"--tls-key {private_key}" if private_key else "the same file or in --tls-key"
        raise InputError(
            f"--tls-cert {certificate} must be a PEM certificate, with its key in {location}",
            code="invalid_certificate",
        ) from error


def _bind_socket(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        option = "port" if error.errno == errno.EADDRINUSE else None
        message = f"cannot bind to {host}, port {port}: {error.strerror}"
        raise InputError(message, code="bind_failed", option=option) from error
    return listener


@contextmanager
def _stop_gracefully_on_signals() -> Iterator[None]:
    """Make SIGTERM and Ctrl-C stop a server gracefully, and ignore any further Ctrl-C.

    SIGTERM raises `SystemExit`, because uvicorn re-raises it after draining and the default handler
    would skip all clean-up. SIGINT is blocked and converted to one SIGTERM. Child processes inherit
    the signal mask, so only this process stops them. Enter the context before starting any thread.
    """

    def forward_interrupt() -> None:
        signal.sigwait({signal.SIGINT})
        os.kill(os.getpid(), signal.SIGTERM)
        while signal.sigwait({signal.SIGINT}):
            print_diagnostic("Stopping as soon as the requests in progress have finished.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    threading.Thread(target=forward_interrupt, daemon=True).start()
    try:
        yield
    except Exception:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        raise


@commands.command("worker")
def run_job_worker() -> None:
    """Run the registry's training, ranking and evaluation jobs, one at a time."""
    run_worker(load_settings(), threading.Event())


@commands.command("follow")
def follow_logs(
    backend: Backend,
    log_paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOG...",
            help="Zeek, Suricata EVE or audit logs, or the directory of Zeek's current logs.",
        ),
    ],
    model: OptionalModelOption = None,
    sensor: SensorOption = None,
    host: Annotated[
        str | None, typer.Option(help="HOST in the user names LOGIN@HOST. Defaults to this host.")
    ] = None,
    flags: Annotated[
        bool, typer.Option("--flags", help="Set this if the users were enrolled with --flags.")
    ] = False,
    archive_pattern: Annotated[
        Path | None,
        typer.Option(
            "--archive",
            metavar="PATTERN",
            help="A glob for files rotated to another directory: '/archive/*/conn.*.log.gz'.",
        ),
    ] = None,
    state_directory: Annotated[
        Path | None,
        typer.Option("--state", file_okay=False, help="The directory that stores read offsets."),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Send the existing lines and exit.")] = False,
) -> None:
    """Send new log lines as they are written, across rotations, restarts and outages."""
    log_paths = list(dict.fromkeys(path.absolute() for path in log_paths))
    log_names = ", ".join(map(str, log_paths))
    archive_pattern = archive_pattern and archive_pattern.absolute()
    _validate_log_paths(log_paths, archive_pattern, once)
    log_paths = list(dict.fromkeys(chain.from_iterable(map(list_log_paths, log_paths))))
    sensor = validate_name(sensor or socket.gethostname())
    host = host or socket.gethostname()
    with ExitStack() as stack:
        followers = []
        for path in log_paths:
            state_file = StateFile(state_directory or user_state_path("picket") / "follow", path)
            stack.enter_context(state_file.acquire_lock())
            log = stack.enter_context(closing(RotatingLog(path, archive_pattern)))
            followers.append(LogFollower(log, state_file))
        client = stack.enter_context(backend.open_client(analyse=True))
        shipper = Shipper(client, sensor, model, host, flags, print_diagnostic)
        if not once:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.enter_context(suppress(KeyboardInterrupt))
            print_diagnostic(f"Following {log_names}. Press Ctrl-C to stop.")
        ship_logs(followers, shipper, once=once)
    if once and not any(follower.state.kind or follower.log.active_file for follower in followers):
        raise InputError(f"{log_names} contains no current Zeek log", code="log_missing")
    for follower in followers:
        if once and not follower.is_at_end:
            print_diagnostic(f"The last line of {follower.log.path} has no newline; not sent yet.")
    totals = [f"{name}: {count:,}." for name, count in shipper.totals.items() if count]
    print_diagnostic(" ".join(totals) or NO_NEW_LINES_MESSAGE)


def _validate_log_paths(paths: list[Path], archive_pattern: Path | None, once: bool) -> None:
    if archive_pattern and (len(paths) > 1 or paths[0].is_dir()):
        message = "--archive accepts one log file; follow the others with a second command"
        raise InputError(message, code="conflicting_options")
    for path, other_path in permutations(paths, 2):
        if is_rotation_of(path, other_path):
            message = f"omit {other_path}: rotations of {path.name} are followed automatically"
            raise InputError(message, code="duplicate_log")
    for path in paths:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not a regular file", code="invalid_log")
        if path.suffix in (".gz", ".bz2", ".xz", ".zst"):
            message = f"{path} is compressed and cannot grow; load it with `picket ingest`"
            raise InputError(message, code="invalid_log")
        if not path.exists():
            if once or not path.parent.is_dir():
                raise InputError(f"{path} does not exist", code="log_missing")
            print_diagnostic(f"{path} does not exist yet.")
