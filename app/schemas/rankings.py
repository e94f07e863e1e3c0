"""Request and response models of feature rankings, and their CSV form."""

import csv
import io
from collections.abc import Sequence
from dataclasses import fields
from typing import Literal

from pydantic import BaseModel, Field

from picket.app.core.escaping import escape_spreadsheet_formula
from picket.app.schemas.common import Name, OptionalVersion, RequestBody
from picket.app.schemas.constants import DEFAULT_MODEL
from picket.training.core.errors import InputError
from picket.training.data.schema import Schema
from picket.training.ranking.results import (
    AblationEvidence,
    FeatureChoice,
    ImportanceLevel,
    Ranking,
    RankingAgreement,
    RankingClassifier,
    RankingMethod,
    compute_agreement,
)

_CSV_COLUMNS = ("class", "rank", "feature", "number", "level", "score", "description")
_CSV_COLUMNS_BY_METHOD: dict[RankingMethod, tuple[str, ...]] = {
    "performance": tuple(field.name for field in fields(AblationEvidence)),
    "svdf": ("weight", "category"),
}


class RankingQuery(RequestBody):
    model: Name = DEFAULT_MODEL
    version: OptionalVersion = None
    method: RankingMethod = "performance"
    class_name: str | None = Field(
        default=None, alias="class", max_length=1000, description="Only this class."
    )
    level: ImportanceLevel | None = Field(default=None, description="Only features at this level.")
    format: Literal["json", "csv"] | None = Field(
        default=None, description="Default: CSV if the Accept header is text/csv, else JSON."
    )


class RankedFeatureRead(BaseModel):
    feature: str
    number: int = Field(description="The feature's 1-based column number.")
    rank: int
    level: ImportanceLevel
    score: float = Field(
        description="performance: accuracy lost on removal, in points. svdf: the absolute weight."
    )
    description: str
    evidence: AblationEvidence | None = Field(description="Only for the performance method.")
    weight: float | None = Field(
        description="Only for svdf: positive if higher values indicate the class."
    )
    category: str | None = Field(description="Only for svdf: the category that has `weight`.")


class RankingRead(BaseModel):
    model: str | None = None
    version: int | None = None
    method: RankingMethod
    classifier: RankingClassifier
    rows: int = Field(description="The number of rows used for ranking.")
    classes: dict[str, list[RankedFeatureRead]] = Field(description="By class, in rank order.")
    agreement: dict[str, RankingAgreement] = Field(description="By class, between the two methods.")
    feature_set: FeatureChoice | None = Field(None, description="The features used by the SVMs.")
    notes: list[str]


def describe_ranking(
    rankings: Sequence[Ranking],
    schema: Schema,
    method: RankingMethod,
    class_name: str | None = None,
    level: ImportanceLevel | None = None,
) -> RankingRead:
    """Build the response for the ranking of `method`, filtered by `class_name` and `level`.

    `rankings` contains the rankings of both methods, from which their agreement is computed.
    """
    ranking = next(ranking for ranking in rankings if ranking.method == method)
    agreements = compute_agreement(*rankings)
    descriptions = {feature.name: feature.description for feature in schema.features}
    class_names = select_classes(ranking, class_name)
    return RankingRead(
        method=method,
        classifier=ranking.classifier,
        rows=ranking.rows,
        classes={
            name: [
                RankedFeatureRead(**vars(entry), description=descriptions.get(entry.feature, ""))
                for entry in ranking.classes[name]
                if level in (None, entry.level)
            ]
            for name in class_names
        },
        agreement={name: agreements[name] for name in class_names if name in agreements},
        notes=list(ranking.notes),
    )


def select_classes(ranking: Ranking, class_name: str | None) -> list[str]:
    """Return the ranked classes that equal `class_name`, ignoring case; all of them for None."""
    if class_name is None:
        return list(ranking.classes)
    if matches := [name for name in ranking.classes if name.casefold() == class_name.casefold()]:
        return matches
    ranked_classes = ", ".join(ranking.classes) or "none"
    message = f"class {class_name!r} is not among the ranked classes: {ranked_classes}."
    if note := ranking.get_unranked_note(class_name):
        message += f" {note}"
    raise InputError(
        message,
        code="class_not_ranked",
        class_name=class_name,
        ranked_classes=list(ranking.classes),
    )


def format_ranking_csv(ranking: RankingRead) -> str:
    """Return CSV text with a header and one row per class and feature."""
    columns = (*_CSV_COLUMNS, *_CSV_COLUMNS_BY_METHOD[ranking.method])
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    for class_name, entries in ranking.classes.items():
        for entry in entries:
            evidence = vars(entry.evidence) if entry.evidence else {}
            cells = {"class": class_name, **vars(entry), **evidence}
            writer.writerow(_format_cell(cells.get(column)) for column in columns)
    return buffer.getvalue()


def _format_cell(value: object) -> object:
    cell = " ".join(value) if isinstance(value, tuple) else value
    return escape_spreadsheet_formula(cell) if isinstance(cell, str) else cell
