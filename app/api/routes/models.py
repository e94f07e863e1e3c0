"""Routes for connection models: versions, feature rankings and the self-organising map."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from picket.app.api.bodies import BINARY_SCHEMA, OPENAPI_BINARY_REQUEST, read_batch, run_batch
from picket.app.api.dependencies import (
    AdminCaller,
    DatabaseDep,
    ModelCacheDep,
    NameInPath,
    NumberInPath,
    ReadCaller,
    VersionInQuery,
)
from picket.app.errors import NotFoundError
from picket.app.registry import models as registry
from picket.app.registry.models import MODELS
from picket.app.schemas.models import (
    ChildGridRead,
    GridRead,
    MapRead,
    ModelList,
    ModelRead,
    Promotion,
    TraceStep,
    UnitRead,
    VersionDetail,
)
from picket.app.schemas.rankings import (
    RankingQuery,
    RankingRead,
    describe_ranking,
    format_ranking_csv,
)
from picket.training.connections.model import ConnectionModel
from picket.training.core.errors import DamagedModelError, InputError

router = APIRouter(tags=["Models"])


@router.get("/models")
def list_models(caller: ReadCaller, database: DatabaseDep) -> ModelList:
    with database.begin_read() as session:
        return ModelList(models=registry.list_models(session))


@router.get("/models/{name}")
def show_model(name: NameInPath, caller: ReadCaller, database: DatabaseDep) -> ModelRead:
    with database.begin_read() as session:
        return registry.describe_model(MODELS.get_model(session, name))


@router.get("/models/{name}/versions/{version}")
def show_version(
    name: NameInPath, version: NumberInPath, caller: ReadCaller, database: DatabaseDep
) -> VersionDetail:
    with database.begin_read() as session:
        return registry.describe_version(session, name, version)


@router.post("/models/{name}/promote")
def promote_model(
    name: NameInPath, payload: Promotion, caller: AdminCaller, database: DatabaseDep
) -> ModelRead:
    """Make a version live. Every server loads it within two seconds."""
    with database.begin_write() as session:
        row = registry.promote_model(
            session, name, payload.version, actor=caller.name, force=payload.force
        )
        return registry.describe_model(row)


@router.post("/models/{name}/rollback")
def roll_back_model(name: NameInPath, caller: AdminCaller, database: DatabaseDep) -> ModelRead:
    """Restore the previous live version."""
    with database.begin_write() as session:
        return registry.describe_model(MODELS.roll_back_version(session, name, actor=caller.name))


@router.get(
    "/models/{name}/versions/{version}/export",
    response_class=Response,
    responses={200: {"content": {"application/zip": BINARY_SCHEMA}}},
)
def export_version(
    name: NameInPath, version: NumberInPath, caller: AdminCaller, database: DatabaseDep
) -> Response:
    """Download a version's archive. Requires the admin scope: support vectors are training rows."""
    with database.begin_read() as session:
        archive = MODELS.read_archive(name, MODELS.get_version(session, name, version))
    headers = {"Content-Disposition": f'attachment; filename="{name}-{version}.picket"'}
    return Response(archive, media_type="application/zip", headers=headers)


@router.post("/models/{name}/versions", status_code=201, openapi_extra=OPENAPI_BINARY_REQUEST)
async def import_version(
    name: NameInPath, request: Request, caller: AdminCaller, database: DatabaseDep
) -> VersionDetail:
    """Store an exported archive as the model's next version."""
    archive = await read_batch(request)

    def store_archive() -> VersionDetail:
        try:
            summary = registry.build_summary(registry.unpack_model(archive))
        except DamagedModelError as error:
            # A damaged upload is invalid input (422), not a conflict in the registry (409).
            raise InputError(str(error), code=error.code, **error.details) from error
        with database.begin_write() as session:
            row = MODELS.add_version(
                session, name, archive=archive, summary=summary, actor=caller.name, action="import"
            )
            return registry.describe_version(session, name, row.number)

    return await run_batch(request, store_archive)


@router.delete("/models/{name}/versions/{version}", status_code=204)
def delete_version(
    name: NameInPath, version: NumberInPath, caller: AdminCaller, database: DatabaseDep
) -> None:
    """Delete a version that is not live."""
    with database.begin_write() as session:
        MODELS.delete_version(session, name, version, actor=caller.name)


@router.delete("/models/{name}", status_code=204)
def delete_model(name: NameInPath, caller: AdminCaller, database: DatabaseDep) -> None:
    """Delete a model and all its versions."""
    with database.begin_write() as session:
        MODELS.delete_model(session, name, actor=caller.name)


@router.get("/rankings", response_model=RankingRead, responses={200: {"content": {"text/csv": {}}}})
def show_rankings(
    request: Request,
    query: Annotated[RankingQuery, Query()],
    caller: ReadCaller,
    models: ModelCacheDep,
) -> RankingRead | Response:
    """Return the feature ranking of each class, its evidence, and the two methods' agreement."""
    served_model = models.get_model(query.model, query.version)
    model = served_model.model
    if not model.rankings:
        raise NotFoundError(
            f"model {served_model.name!r} was trained without labels, so it has no rankings",
            code="no_rankings",
            model=served_model.name,
        )
    ranking = describe_ranking(
        model.rankings, model.schema, query.method, query.class_name, query.level
    )
    if query.format == "csv" or (not query.format and request.headers.get("accept") == "text/csv"):
        return Response(format_ranking_csv(ranking), media_type="text/csv")
    ranking.model, ranking.version = served_model.name, served_model.version
    ranking.feature_set = model.feature_choice
    return ranking


@router.get("/models/{name}/map")
def show_map(
    name: NameInPath,
    caller: ReadCaller,
    models: ModelCacheDep,
    version: VersionInQuery = None,
    children: Annotated[bool, Query(description="Include the second-level grids.")] = False,
) -> MapRead:
    """Return the self-organising map: its units, error measures and training trace."""
    served_model = models.get_model(name, version)
    model, som = served_model.model, served_model.model.som
    top_grid, *child_grids = som.grids
    return MapRead(
        **dict(_describe_grid(model, top_grid)),
        model=served_model.name,
        version=served_model.version,
        training=model.card.options.map_training,
        classes=list(model.classes),
        quantisation_error=som.quantisation_error,
        topographic_error=som.topographic_error,
        trace=[
            TraceStep(presentations=count, learning_rate=rate, radius=radius, mean_distance=mean)
            for count, rate, radius, mean in som.trace.tolist()
        ],
        split_units=som.split_units.tolist(),
        children=[
            ChildGridRead(**dict(_describe_grid(model, grid)), parent=parent)
            for parent, grid in zip(som.split_units.tolist(), child_grids, strict=True)
            if children
        ],
    )


def _describe_grid(model: ConnectionModel, unit_indices: range) -> GridRead:
    som = model.som
    u_matrix = som.compute_u_matrix(unit_indices)
    side = len(u_matrix)
    units = []
    for position, unit in enumerate(unit_indices):
        hit_counts = dict(zip(model.classes, som.hit_counts[unit].tolist(), strict=True))
        # A split unit has no label, because its children classify; show its majority class.
        class_index = som.hit_counts[unit].argmax() if unit in som.split_units else som.labels[unit]
        units.append(
            UnitRead(
                row=position // side,
                column=position % side,
                hits=sum(hit_counts.values()),
                classes={name: count for name, count in hit_counts.items() if count},
                label=model.classes[class_index] if class_index >= 0 else None,
                prototype=dict(zip(model.schema.names, model.prototype_values[unit], strict=True)),
            )
        )
    return GridRead(side=side, u_matrix=u_matrix.round(4).tolist(), units=units)
