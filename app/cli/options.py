"""Arguments, options and groups of options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from picket.app.schemas.constants import MAX_INT32
from picket.training.connections.options import TrainingOptions
from picket.training.core.errors import InputError
from picket.training.data.verdicts import Detector
from picket.training.ranking.options import (
    BUILT_IN_RULES,
    CostMeasure,
    FeatureSetName,
    RankingOptions,
)
from picket.training.ranking.results import RankingClassifier
lazy from picket.training.tabular.columns import TableOptions

DEFAULT_TRAINING = TrainingOptions()
DEFAULT_RANKING = RankingOptions()
COLUMN_SYNTAX = "Accepts names, numbers, or ranges such as 10-22."

declare_column_option = functools.partial(typer.Option, rich_help_panel="Columns")
declare_ranking_option = functools.partial(typer.Option, rich_help_panel="Feature ranking")

InputFiles = Annotated[
    list[Path],
    typer.Argument(
        exists=True,
        allow_dash=True,
        metavar="PATH...",
        help="Files, directories or archives; - for standard input.",
    ),
]
ExistingFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
VersionArgument = Annotated[int, typer.Argument(min=1, max=MAX_INT32)]
OptionalVersionArgument = Annotated[
    int | None, typer.Argument(min=1, max=MAX_INT32, help="Defaults to the live version.")
]
VersionOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_INT32, help="Defaults to the live version.")
]
ModelOption = Annotated[str, typer.Option("--model", help="The connection model's name.")]
OptionalModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", help="A connection model to run in addition to the behaviour detectors."
    ),
]
SensorOption = Annotated[
    str | None, typer.Option(help="The sensor's name. Defaults to this host's name.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SeedOption = Annotated[int, typer.Option(min=0, max=MAX_INT32, help="The random seed.")]
DetectorOption = Annotated[Detector, typer.Option(help="fused combines the SVMs and the SOM.")]
BudgetOption = Annotated[
    float, typer.Option(help="The fraction of normal records or blocks that may be flagged.")
]
PromoteFlag = Annotated[
    bool,
    typer.Option("--promote", help="Make the new version live. A first version is always live."),
]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Promote even if it would reject currently valid requests.")
]
ExportPathOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", dir_okay=False, help="Defaults to NAME-VERSION.picket."),
]
AuditHostOption = Annotated[
    str | None,
    typer.Option(help="The host of an audit log that has no node= field. Defaults to this host."),
]
CommandFlagsFlag = Annotated[
    bool, typer.Option("--flags", help="Also use sudo and flag names, but never flag values.")
]
ClassifierOption = Annotated[
    RankingClassifier, declare_ranking_option(help="The classifier refitted without each feature.")
]


def validate_output_path(path: Path, input_paths: Sequence[Path]) -> None:
    """Reject, before any slow work, an output file that cannot be created or that is an input."""
    if not path.parent.is_dir():
        raise InputError(f"directory {path.parent} does not exist", code="invalid_output_path")
    if path.resolve() in map(Path.resolve, input_paths):
        raise InputError(f"the output file {path} is also an input", code="invalid_output_path")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file", code="invalid_output_path")


class CommandGroup(typer.Typer):
    """A Typer application whose commands can accept a dataclass as a group of options."""

    def command(self, *args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Any]:
        register_command = super().command(*args, **kwargs)

        def register_function(function: Callable[..., Any]) -> Callable[..., Any]:
            register_command(_expand_option_groups(function))
            return function

        return register_function


def _expand_option_groups(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that Typer sees the fields of each dataclass parameter as options.

    The wrapper builds each dataclass from the parsed options, and then calls `function`.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type[Any]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    def run_command(**arguments: Any) -> Any:
        for name, group in groups.items():
            values = {field: arguments.pop(field) for field in group.__dataclass_fields__}
            arguments[name] = group(**values)
        return function(**arguments)

    run_command.__doc__ = function.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    return run_command


@dataclass
class ColumnOptions:
    """The options that override the inferred roles of a file's columns."""

    label: Annotated[str | None, declare_column_option(help="The column of class labels.")] = None
    normal_class: Annotated[
        list[str] | None,
        declare_column_option(help="A label of normal traffic, or a pattern with *. Repeatable."),
    ] = None
    ignore_label: Annotated[
        list[str] | None,
        declare_column_option(help="Skip rows with this label or pattern. Repeatable."),
    ] = None
    drop: Annotated[
        list[str] | None, declare_column_option(help=f"Exclude columns. {COLUMN_SYNTAX}")
    ] = None
    keep: Annotated[
        list[str] | None,
        declare_column_option(help=f"Use columns that inference would exclude. {COLUMN_SYNTAX}"),
    ] = None
    category: Annotated[
        list[str] | None,
        declare_column_option(help=f"Read numeric columns as categorical. {COLUMN_SYNTAX}"),
    ] = None

    def to_table_options(self) -> TableOptions:
        return TableOptions(
            label=self.label,
            normal_class=tuple(self.normal_class) if self.normal_class else None,
            ignore_labels=tuple(self.ignore_label or ()),
            drop=tuple(self.drop or ()),
            keep=tuple(self.keep or ()),
            categories=tuple(self.category or ()),
        )


@dataclass
class RankingCriteria:
    """The options that determine each feature's importance level."""

    rules: Annotated[
        str | None,
        declare_ranking_option(help=f"The rule table: {', '.join(BUILT_IN_RULES)} or a TOML file."),
    ] = None
    cost: Annotated[
        CostMeasure,
        declare_ranking_option(help="Count operations, or measure time (not reproducible)."),
    ] = DEFAULT_RANKING.cost
    tolerance: Annotated[
        float,
        declare_ranking_option(help="The largest relative change in errors that is ignored."),
    ] = DEFAULT_RANKING.tolerance
    svdf_threshold: Annotated[
        float,
        declare_ranking_option(help="The minimum important weight, as a fraction of the largest."),
    ] = DEFAULT_RANKING.svdf_threshold

    def to_ranking_options(
        self,
        classifier: RankingClassifier,
        feature_set: FeatureSetName = DEFAULT_RANKING.feature_set,
    ) -> RankingOptions:
        """Build `RankingOptions`, reading the rule table's file if `--rules` names one."""
        rules = self.rules
        if rules is not None and rules not in BUILT_IN_RULES:
            try:
                rules = Path(rules).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"--rules must be {', '.join(BUILT_IN_RULES)} or a UTF-8 TOML file: {error}",
                    code="unreadable_rules",
                ) from error
        return RankingOptions(
            feature_set, classifier, rules, self.cost, self.tolerance, self.svdf_threshold
        )
