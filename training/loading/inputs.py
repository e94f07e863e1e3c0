"""Opens sources, and determines whether they contain tables or one kind of sensor data."""

import shutil
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from picket.training.core.errors import InputError
from picket.training.core.progress import ProgressCallback, ignore_progress
from picket.training.data.schema import SENSOR_KINDS, Schema, SensorKind
from picket.training.data.sources import Document, Source, iter_documents
from picket.training.sensors.readers import detect_log_format, read_declared_kind
lazy from picket.training.loading.parquet_logs import open_parquet_log
lazy from picket.training.sensors.capture_files import read_start_time


class Inputs:
    """The decompressed files of some sources. Iterate over `documents` once, then close it.

    The first file that the user named, or else the first sensor file in a directory or an
    archive, determines `kind`.

    Attributes:
        kind: The kind of sensor data, or None if the files are tables.
        documents: All files, including empty ones and a directory's unrecognised ones.
        damage: The errors of the truncated or corrupt sensor files read so far. In a table, such
            an error is raised.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        progress: ProgressCallback,
        schema: Schema | None,
        default_kind: SensorKind | None,
    ) -> None:
        self._is_table_schema = schema is not None and schema.source not in SENSOR_KINDS
        self._default_kind = default_kind
        self.name = ", ".join(source.name for source in sources[:3]) or "The input"
        self.kind: SensorKind | None = None
        self.damage: list[InputError] = []
        self._is_detecting = True
        self._progress = progress
        self._generator = self._iter_checked_documents(self._iter_all_documents(sources, progress))
        # Run the generator up to its first document, which sets `kind`.
        self.documents = chain(list(islice(self._generator, 1)), self._generator)

    def close(self) -> None:
        """Close the open files and delete the temporary ones."""
        self._generator.close()

    def detect_kind(self, document: Document) -> SensorKind | None:
        """Return the kind of sensor data in `document`, or None if it is anything else."""
        kind = detect_log_format(document.head)
        # A model that was trained on a flow export as a table must read it in the same way.
        is_native = kind in ("capture", "suricata") or document.head.startswith(b"#")
        if self._is_table_schema and not is_native:
            return None
        return kind or (None if document.is_member else self._default_kind)

    def _iter_all_documents(
        self, sources: Sequence[Source], progress: ProgressCallback
    ) -> Generator[Document]:
        for index, source in enumerate(sources):

            def report_progress(fraction: float, source_index: int = index) -> None:
                progress("Reading", (source_index + fraction) / len(sources))

            for document in iter_documents(source, report_progress, self._handle_damage):
                if document.head.startswith(b"PAR1") and not self._is_table_schema:
                    with open_parquet_log(document) as converted:
                        yield converted
                else:
                    yield document

    def _handle_damage(self, error: InputError) -> None:
        if self.kind is None and not self._is_detecting:
            raise error
        self.damage.append(error)

    def _iter_checked_documents(self, generator: Generator[Document]) -> Generator[Document]:
        with ExitStack() as stack:
            documents: Iterator[Document] = stack.enter_context(closing(generator))
            # An archive can be read only once, so the files before the deciding one are copied.
            copies: list[tuple[Document, Path]] = []
            for document in documents:
                self.kind = self.detect_kind(document)
                if self.kind or (document.head.strip() and not document.is_member):
                    documents = chain([document], documents)
                    break
                if not copies:
                    directory = stack.enter_context(tempfile.TemporaryDirectory())
                path = Path(directory, str(len(copies)))
                with path.open("wb") as file:
                    shutil.copyfileobj(document.stream, file)
                copies.append((document, path))
            self._is_detecting = False
            if self.damage and self.kind is None:
                raise self.damage[0]
            for document, path in copies:
                with path.open("rb") as stream:
                    yield replace(document, stream=stream)
            documents = map(self._check_kind, documents)
            yield from self._sort_captures(documents) if self.kind == "capture" else documents

    def _sort_captures(self, documents: Iterator[Document]) -> Generator[Document]:
        """Yield the captures in order of their first packets, because connections span files."""
        captures: list[tuple[float, Source]] = []
        with ExitStack() as stack:
            directory = None
            for document in documents:
                is_capture = self.detect_kind(document) and not read_declared_kind(document.head)
                if not is_capture or not (document.path or document.is_member):
                    yield document
                    continue
                if not (path := document.path):
                    # The members of an archive can be read only in their stored order.
                    directory = directory or stack.enter_context(tempfile.TemporaryDirectory())
                    path = Path(directory, str(len(captures)))
                    with path.open("wb") as file:
                        shutil.copyfileobj(document.stream, file)
                source = replace(Source.from_path(path.absolute()), name=document.name)
                captures.append((read_start_time(document.head), source))
            captures.sort(key=lambda capture: capture[0])
            yield from self._iter_all_documents([source for _, source in captures], self._progress)

    def _check_kind(self, document: Document) -> Document:
        kind = self.detect_kind(document)
        is_ignorable = kind is None and (document.is_member or not document.head.strip())
        if kind != self.kind and not is_ignorable:
            raise InputError(
                f"{document.name} ({kind or 'table'}) is a different kind of source from the files"
                f" before it ({self.kind or 'table'}). Read each kind separately.",
                code="mixed_sources",
                file=document.name,
            )
        return document


def open_inputs(
    sources: Sequence[Source],
    progress: ProgressCallback = ignore_progress,
    schema: Schema | None = None,
    *,
    default_kind: SensorKind | None = None,
) -> Inputs:
    """Open `sources` and detect their kind.

    Args:
        schema: The schema of the model that will score the input, if there is one.
        default_kind: The kind of a named file that matches no sensor format. By default, a table.
    """
    return Inputs(sources, progress, schema, default_kind)
