"""The `picket jobs` commands, and the `picket datasets` commands that provide their input."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy import httpx
lazy import rich.filesize
lazy from pydantic import TypeAdapter, ValidationError

from picket.app.cli.backend import Backend, upload_connections
from picket.app.cli.options import AuditHostOption, CommandFlagsFlag, CommandGroup, JsonFlag
from picket.app.cli.output import (
    print_diagnostic,
    print_json,
    print_result,
    print_table,
    show_progress,
)
from picket.training.core.errors import InputError
lazy from picket.app.schemas.jobs import JobDetail, JobSpec, TaggedJobSpec
lazy from picket.training.commands.histories import read_history_files
lazy from picket.training.datasets import download

DOWNLOAD_TIMEOUT_SECONDS = 30

job_commands = CommandGroup(help="Submit, monitor and cancel jobs.", no_args_is_help=True)
dataset_commands = CommandGroup(
    help="Upload datasets for jobs, or download public datasets.", no_args_is_help=True
)

JobIdArgument = Annotated[int, typer.Argument(metavar="JOB", help="The job's id.")]


@job_commands.command("submit")
def submit_job(
    backend: Backend,
    spec: Annotated[
        str, typer.Argument(help='The body of POST /jobs: \'{"kind": "rank", "datasets": [1]}\'.')
    ],
) -> None:
    """Queue a job on uploaded datasets, and print its id."""
    try:
        job_spec: JobSpec = TypeAdapter(TaggedJobSpec).validate_json(spec)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, ("spec", *first_error["loc"])))
        raise InputError(f"{location}: {first_error['msg']}", code="invalid_job_spec") from None
    with backend.open_client() as client:
        print_result(str(client.jobs.submit(job_spec).id))


@job_commands.command("list")
def list_jobs(
    backend: Backend,
    limit: Annotated[int, typer.Option(help="The maximum number of jobs.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """List jobs, newest first."""
    with backend.open_client() as client:
        response = client.jobs.list_jobs(limit=limit)
    if as_json:
        print_json(response)
        return
    rows = []
    for job in response.jobs:
        progress = f"{job.stage or 'starting'}, {job.progress:.0%}"
        note = progress if job.status == "running" else job.error
        rows.append([job.id, job.kind, job.status, job.created_by, f"{job.created_at:%F %R}", note])
    print_table(["job", "kind", "status", "submitted by", "submitted", "note"], rows)


@job_commands.command("show")
def show_job(backend: Backend, job_id: JobIdArgument, as_json: JsonFlag = False) -> None:
    """Show a job's status and log. --json includes its full result."""
    with backend.open_client() as client:
        _print_job(client.jobs.get_job(job_id), as_json)


@job_commands.command("wait")
def wait_for_job(backend: Backend, job_id: JobIdArgument, as_json: JsonFlag = False) -> None:
    """Wait until a job finishes. The exit code is 1 unless it succeeds."""
    with backend.open_client() as client, show_progress() as progress:
        job = client.jobs.wait(job_id, progress)
    _print_job(job, as_json)


@job_commands.command("cancel")
def cancel_job(backend: Backend, job_id: JobIdArgument) -> None:
    """Cancel a queued or running job. A cancelled job stores no version."""
    with backend.open_client() as client:
        client.jobs.cancel_job(job_id)
    print_diagnostic(f"Cancelled job {job_id}.")


def _print_job(job: JobDetail, as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    print_table(
        ["time", "event"],
        [[f"{entry.at:%F %T}", entry.message] for entry in job.log],
        title=f"Job {job.id} ({job.kind}): {job.status}",
    )
    result = job.result or {}
    # The result describes one model version, or a profile version for each user, or neither.
    for version in [result, *result.get("users", {}).values()]:
        if "link" in version:
            state = "live" if version["live"] else "not live until promoted"
            print_result(f"Stored version {version['version']}, {state}: {version['link']}")
    for user, reason in result.get("skipped", {}).items():
        print_diagnostic(f"Skipped {user}: {reason}")
    if result and job.kind in ("rank", "evaluate"):
        print_diagnostic(f"To print the result: picket jobs show {job.id} --json")
    if promotion_error := result.get("promotion_refused"):
        print_diagnostic(f"Not promoted: {promotion_error}")


@dataset_commands.command("upload")
def upload_dataset(
    backend: Backend,
    path: Annotated[Path, typer.Argument(help="A file or a directory.")],
    kind: Annotated[Literal["connections", "commands"], typer.Option(help="The type of data.")],
    user: Annotated[str | None, typer.Option(help="The owner of a shell history.")] = None,
    label: Annotated[
        str | None, typer.Option(help="The label column of a log, if it is not `label`.")
    ] = None,
    host: AuditHostOption = None,
    flags: CommandFlagsFlag = False,
) -> None:
    """Store a dataset in the registry and print its id.

    Command arguments, and a sensor's URLs, credentials and payloads, are not sent.
    """
    with backend.open_client() as client:
        if kind == "commands":
            histories = read_history_files(
                [path], user=user, host=host, flags=flags, on_warning=print_diagnostic
            )
            dataset_id = client.datasets.upload_histories(histories, str(path)).id
        else:
            (dataset_id,) = upload_connections(client, [path], label, name=path.resolve().name)
    print_result(str(dataset_id))


@dataset_commands.command("list")
def list_datasets(backend: Backend, as_json: JsonFlag = False) -> None:
    """List the uploaded datasets."""
    with backend.open_client() as client:
        response = client.datasets.list_datasets()
    if as_json:
        print_json(response)
        return
    rows = [
        [
            dataset.id,
            dataset.name,
            dataset.kind,
            rich.filesize.decimal(dataset.size),
            dataset.created_by,
            dataset.created_at.date(),
        ]
        for dataset in response.datasets
    ]
    print_table(["id", "name", "kind", "size", "uploaded by", "uploaded"], rows)


@dataset_commands.command("delete")
def delete_dataset(backend: Backend, dataset_id: int) -> None:
    """Delete an uploaded dataset. Versions that were trained on it are kept."""
    with backend.open_client() as client:
        client.datasets.delete_dataset(dataset_id)
    print_diagnostic(f"Deleted dataset {dataset_id}.")


@dataset_commands.command("fetch")
def fetch_datasets(
    directory: Annotated[
        Path, typer.Argument(help="The directory in which to create kdd99/ and schonlau/.")
    ] = Path("data"),
    mirror: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Download from URL/FILE_NAME, not from the publishers."),
    ] = None,
) -> None:
    """Download KDD Cup 1999 and Schonlau's command histories, and verify their checksums."""
    results, errors = [], []
    with show_progress() as progress:
        for file in download.PUBLIC_FILES:
            try:
                is_new = download.fetch_file(
                    file, directory, _stream_download, mirror=mirror, progress=progress
                )
            except download.DownloadError as error:
                errors.append(error)
                continue
            path = directory / file.directory / ("User*" if file.members else file.name)
            results.append(f"{path}: {'downloaded' if is_new else 'already present'}, checksum ok")
    for result in results:
        print_result(result)
    if errors:
        causes = [cause for error in errors for cause in error.details["causes"]]
        raise download.DownloadError("\n".join(map(str, errors)), causes=causes, option="mirror")


def _stream_download(url: str) -> Iterator[tuple[bytes, float]]:
    """Yield each chunk of the response body with the fraction downloaded so far."""
    try:
        with httpx.stream(
            "GET",
            url,
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            timeout=DOWNLOAD_TIMEOUT_SECONDS,
        ) as response:
            if not response.is_success:
                raise download.DownloadError(f"the server returned {response.status_code}")
            total_bytes = int(response.headers.get("Content-Length", 0))
            # Some servers declare a .gz file's compression as Content-Encoding, so do not decode.
            for chunk in response.iter_raw():
                yield chunk, response.num_bytes_downloaded / total_bytes if total_bytes else 0.0
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise download.DownloadError(str(error) or type(error).__name__) from error
