"""Builds small synthetic Zeek and Suricata logs for tests."""

import json

from picket.training.data.connections import ConnectionBatch
from picket.training.data.events import EventBatch
from picket.training.data.sources import Source, iter_documents
from picket.training.loading.log_table import build_log_table
from picket.training.loading.sensor_data import read_sensor_data
from picket.training.sensors.readers import SENSOR_FORMATS
from picket.training.sensors.zeek import STANDARD_COLUMNS, ZeekFormat
from picket.training.tabular.columns import TableOptions

DEFAULT_CONNECTION = {
    **{"ts": 1700000000.25, "uid": "Cabc1", "id.orig_h": "10.0.0.1", "id.orig_p": 40000},
    **{"id.resp_h": "10.0.0.2", "id.resp_p": 80, "proto": "tcp", "service": "http"},
    **{"duration": 1.5, "orig_bytes": 10, "resp_bytes": 20},
    **{"conn_state": "SF", "history": "ShADdFf"},
    **{"orig_pkts": 3, "orig_ip_bytes": 130, "resp_pkts": 4, "resp_ip_bytes": 180},
}
NO_RESPONSE = {
    **dict.fromkeys(("service", "duration", "orig_bytes", "resp_bytes")),
    **{"conn_state": "S0", "history": "S", "resp_pkts": 0, "resp_ip_bytes": 0},
}
COLUMN_BY_ALIAS = {
    "source": "id.orig_h",
    "source_port": "id.orig_p",
    "target": "id.resp_h",
    "port": "id.resp_p",
}


def make_connection(**overrides):
    return DEFAULT_CONNECTION | {
        COLUMN_BY_ALIAS.get(name, name): value for name, value in overrides.items()
    }


def format_tsv(records, columns=STANDARD_COLUMNS, header=True):
    lines = ["#separator \\x09", "\t".join(["#fields", *columns])] if header else []
    for record in records:
        values = map(record.get, columns)
        lines.append("\t".join("-" if value is None else str(value) for value in values))
    return "".join(line + "\n" for line in lines).encode()


def format_ndjson(records):
    objects = (
        {name: value for name, value in record.items() if value is not None} for record in records
    )
    return "".join(json.dumps(record) + "\n" for record in objects).encode()


def make_flow_event(**overrides):
    times = {"start": "2024-05-01T12:00:00.500000+0200", "end": "2024-05-01T12:00:02.000000+0200"}
    counters = {
        "pkts_toserver": 5,
        "pkts_toclient": 4,
        "bytes_toserver": 500,
        "bytes_toclient": 900,
    }
    return {
        **{"timestamp": "2024-05-01T13:00:00.000000+0200", "flow_id": 77, "event_type": "flow"},
        **{"src_ip": "10.0.0.1", "src_port": 40000, "dest_ip": "10.0.0.2", "dest_port": 443},
        **{"proto": "TCP", "app_proto": "tls", "flow": times | counters},
        "tcp": {"tcp_flags_ts": "1b", "tcp_flags_tc": "1b"},
    } | overrides


def parse_log(text, log_format="zeek"):
    """Return the reader's batch for a log of one chunk, in the order of its lines."""
    reader = SENSOR_FORMATS[log_format].create_reader(ZeekFormat())
    documents = iter_documents(Source.from_bytes("conn.log", text))
    batches = [batch for document in documents for batch in reader.read_events(document)]
    return batches[0] if batches else EventBatch(ConnectionBatch.concatenate([]))


def read_log(text, name="conn.log", **options):
    return read_sensor_data([Source.from_bytes(name, text)], **options)


def read_records(text, log_format="zeek"):
    batch = parse_log(text, log_format)
    assert batch.line_errors.list_first_errors() == []
    return batch.connections.to_frame().to_dicts()


def build_training_table(*texts, **options):
    sources = (Source.from_bytes("conn.log", text) for text in texts)
    data = read_sensor_data(list(sources), label_column=options.get("label"))
    return build_log_table(data, TableOptions(**options))
