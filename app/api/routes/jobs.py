"""Routes for uploaded datasets, and for the training, ranking and evaluation jobs that use them."""

import io
from collections.abc import AsyncIterator, Iterator
from typing import Annotated

import anyio.from_thread
from fastapi import APIRouter, Body, Query, Request, Response

from picket.app.api.bodies import OPENAPI_BINARY_REQUEST, get_media_type, set_body_limit
from picket.app.api.dependencies import (
    AdminCaller,
    DatabaseDep,
    NumberInPath,
    PageCursor,
    PageSize,
    ReadCaller,
)
from picket.app.datasets import store
from picket.app.errors import MediaTypeError
from picket.app.jobs import queue, uploads
from picket.app.schemas.jobs import (
    DatasetList,
    DatasetRead,
    JobDetail,
    JobList,
    JobRead,
    JobSpec,
    JobStatus,
    UploadQuery,
)

EXAMPLE_SPEC = {"kind": "train-connections", "datasets": [1], "model": "trial"}

router = APIRouter()


@router.post("/datasets", status_code=201, openapi_extra=OPENAPI_BINARY_REQUEST, tags=["Datasets"])
def upload_dataset(
    request: Request,
    query: Annotated[UploadQuery, Query()],
    caller: AdminCaller,
    database: DatabaseDep,
) -> DatasetRead:
    """Store the request body as a dataset: up to 2 GB, optionally compressed.

    For logs, captures and flow exports, only connections and names are stored. For a command
    history, only the command names are stored.
    """
    if get_media_type(request) == "multipart/form-data":
        raise MediaTypeError(
            "multipart/form-data is not supported; send the file as the body (curl --data-binary)"
        )
    set_body_limit(request, request.app.state.max_upload_bytes)
    body = io.BufferedReader(uploads.ChunkStream(_iterate_from_thread(request.stream())))
    return uploads.store_upload(database, body, query, actor=caller.name)


@router.get("/datasets", tags=["Datasets"])
def list_datasets(caller: ReadCaller, database: DatabaseDep) -> DatasetList:
    with database.begin_read() as session:
        return DatasetList(datasets=store.list_datasets(session))


@router.delete("/datasets/{dataset}", status_code=204, tags=["Datasets"])
def delete_dataset(dataset: NumberInPath, caller: AdminCaller, database: DatabaseDep) -> None:
    """Delete a dataset, unless a queued or running job uses it. Trained versions remain."""
    store.delete_dataset(database, dataset, actor=caller.name)


@router.post("/jobs", status_code=202, tags=["Jobs"])
def submit_job(
    spec: Annotated[JobSpec, Body(discriminator="kind", examples=[EXAMPLE_SPEC])],
    response: Response,
    caller: AdminCaller,
    database: DatabaseDep,
) -> JobRead:
    """Queue a job on uploaded datasets. The `Location` header has the URL to poll."""
    with database.begin_write() as session:
        job = queue.submit_job(session, spec, actor=caller.name)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.get("/jobs", tags=["Jobs"])
def list_jobs(
    caller: ReadCaller,
    database: DatabaseDep,
    status: JobStatus | None = None,
    before: PageCursor = None,
    limit: PageSize = 100,
) -> JobList:
    with database.begin_read() as session:
        return JobList(jobs=queue.list_jobs(session, status, limit, before))


@router.get("/jobs/{job}", tags=["Jobs"])
def show_job(job: NumberInPath, caller: ReadCaller, database: DatabaseDep) -> JobDetail:
    """Return a job's progress and log, and its result once it has succeeded."""
    with database.begin_read() as session:
        return queue.describe_job(session, job)


@router.post("/jobs/{job}/cancel", tags=["Jobs"])
def cancel_job(job: NumberInPath, caller: AdminCaller, database: DatabaseDep) -> JobRead:
    """Cancel a queued or running job. No version is stored."""
    with database.begin_write() as session:
        return queue.cancel_job(session, job, actor=caller.name)


def _iterate_from_thread(chunks: AsyncIterator[bytes]) -> Iterator[bytes]:
    """Return a blocking iterator over `chunks`, for use on a worker thread."""

    async def read_chunk() -> bytes | None:
        return await anext(chunks, None)

    return iter(lambda: anyio.from_thread.run(read_chunk), None)
