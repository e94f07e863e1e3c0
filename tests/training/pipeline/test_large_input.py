"""Input above a row limit passes through temporary files, and gives the same results."""

from dataclasses import replace
from random import Random

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source, iter_documents
from picket.training.datasets.office import Office, format_zeek_log
from picket.training.loading.sensor_data import ReadReport, read_sensor_data, read_sensor_parts
from picket.training.loading.sensor_logs import iter_connection_frames, iter_feature_batches
from picket.training.pipeline.files import FileScorer, RowLimits, analyse_files
from picket.training.sensors.suricata import SuricataReader
from tests.training.sensors.logs import (
    build_training_table,
    format_ndjson,
    make_connection,
    make_flow_event,
)

PART_ROW_COUNT = 1500
SMALL_PARTS = RowLimits(max_part_row_count=PART_ROW_COUNT)


def write_logs(directory, seed):
    """Write an office's logs in a random order, with duplicate and interim rows."""
    office = Office(4, 2, 0)
    office.add_attack("port_scan", office.hosts[0])
    office.add_attack("beacon", office.hosts[1])
    logs = office.build_logs()
    logs["open_conn"] = logs["conn"].gather_every(200).with_columns(duration=0.0)
    for name, rows in logs.items():
        rows = pl.concat([rows, rows.gather_every(10)]).sample(fraction=1, shuffle=True, seed=seed)
        (directory / f"{name}.log").write_bytes(format_zeek_log(name, rows))
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("logs"), seed=0)


@pytest.fixture(scope="module")
def model():
    table, _ = build_training_table(format_zeek_log("conn", Office(4, 1, 1).build_logs()["conn"]))
    return train_connection_model(table, TrainingOptions())


def test_parts_have_the_rows_and_features_of_the_whole_input(directory):
    sources, report = [Source.from_path(directory)], ReadReport()
    expected = read_sensor_data(sources)

    parts = list(read_sensor_parts(sources, report, max_row_count=PART_ROW_COUNT))
    frames = iter_connection_frames(parts, features=True, max_row_count=PART_ROW_COUNT)

    assert len(parts) > 3
    assert max(len(part.connections) + len(part.events) for part in parts) <= PART_ROW_COUNT
    assert report == expected.report
    assert report.skipped_lines["duplicate connection"] > 100
    assert_frame_equal(pl.concat(frames), expected.to_frame(features=True), check_exact=True)
    assert_frame_equal(pl.concat(part.events for part in parts), expected.events)


def test_detections_do_not_depend_on_the_part_size(directory):
    expected = analyse_files([directory])
    assert "port_scan" in {detection.label for detection in expected.detections}
    assert analyse_files([directory], limits=SMALL_PARTS) == expected


def test_detections_of_several_periods_are_independent_of_line_order(directory, tmp_path):
    limits = RowLimits(PART_ROW_COUNT, max_period_row_count=2 * PART_ROW_COUNT)
    expected = analyse_files([directory], [directory], limits=limits)
    assert expected.detections
    assert analyse_files([write_logs(tmp_path, seed=1)], [tmp_path], limits=limits) == expected


def test_scored_rows_keep_their_order_and_verdicts(directory, model):
    def score_logs(limits):
        scorer = FileScorer(model, limits=limits)
        batches = list(scorer.score_files([directory]))
        return (
            np.concatenate([batch.connections.uids for batch in batches]).tolist(),
            np.concatenate([batch.verdicts.suspicion for batch in batches]).tolist(),
            # The rows that a model explains are selected for each batch.
            [replace(detection, reasons=[]) for detection in scorer.find_detections()],
        )

    assert score_logs(SMALL_PARTS) == score_logs(RowLimits())


def test_a_column_that_only_one_part_lacks_is_not_missing_from_the_input(model):
    rows = [make_connection(ts=1e9 + index, orig_pkts=None) for index in range(20)]
    rows.append(make_connection(ts=2e9, label="benign"))
    sources, report = [Source.from_bytes("conn.log", format_ndjson(rows))], ReadReport()
    parts = list(read_sensor_parts(sources, report, max_row_count=5))

    assert sum(len(batch.table) for batch in iter_feature_batches(parts, model.schema)) == 1
    assert report.skipped_line_count == 20
    assert all("label" in frame for frame in iter_connection_frames(parts, max_row_count=5))


def test_suricata_merges_dns_events_and_omits_reported_netflows_above_its_limit():
    events = []
    for flow_id in range(1, 41):
        flow = make_flow_event(flow_id=flow_id, src_port=flow_id)
        query = {"type": "query", "rrname": f"host{flow_id}.example"}
        answer = query | {"type": "answer", "answers": [{"rdata": "192.0.2.1"}]}
        netflow = flow["flow"] | {"pkts": 5, "bytes": 500}
        events += [flow | {"event_type": "dns", "dns": dns} for dns in (query, answer)]
        events.append(flow | {"event_type": "netflow", "netflow": netflow})
        events += [flow] if flow_id % 2 else []
    Random(0).shuffle(events)
    reader = SuricataReader(max_row_count=8)
    documents = iter_documents(Source.from_bytes("eve.json", format_ndjson(events)))

    batches = [batch for document in documents for batch in reader.read_events(document)]
    batches += reader.flush_events()

    assert sum(len(batch.connections) for batch in batches) == 40
    answers = pl.concat(batch.events for batch in batches if batch.events is not None)["answers"]
    assert answers.to_list() == [["192.0.2.1"]] * 40
