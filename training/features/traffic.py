"""The feature definitions for sensor logs, and the conversion of connections to a feature table.

Addresses, timestamps, `local_orig` and `local_resp` are deliberately not features: they identify
where and when the attacks of one capture occurred.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from picket.training.data.connections import ConnectionBatch
from picket.training.data.schema import Feature, Schema
from picket.training.data.table import Labels, Table
from picket.training.features.windows import WINDOW_SIZE, FeatureColumns

UNSET_CATEGORY = "none"

_CATEGORICAL_DESCRIPTIONS = {
    "proto": "Transport protocol",
    "service": "Application protocols that the sensor recognised",
    "conn_state": "Final connection state, as Zeek defines it",
}
_NUMERIC_DESCRIPTIONS = {
    "id.resp_p": "Target port",
    "duration": "Seconds from the first packet to the last",
    "orig_bytes": "Payload bytes from the source",
    "resp_bytes": "Payload bytes from the target",
    "orig_pkts": "Packets from the source",
    "orig_ip_bytes": "Bytes from the source, headers included",
    "resp_pkts": "Packets from the target",
    "resp_ip_bytes": "Bytes from the target, headers included",
}
_WINDOW_DESCRIPTIONS = {
    "count": "Connections to this target within 2 s",
    "serror_rate": "Fraction of `count` with a SYN error",
    "rerror_rate": "Fraction of `count` that was rejected",
    "same_srv_rate": "Fraction of `count` to this port",
    "srv_count": "Connections to this port within 2 s",
    "srv_serror_rate": "Fraction of `srv_count` with a SYN error",
    "srv_rerror_rate": "Fraction of `srv_count` that was rejected",
    "srv_diff_host_rate": "Fraction of `srv_count` to other targets",
    "dst_host_count": "Recent connections to this target, up to 100",
    "dst_host_same_srv_rate": "Fraction of `dst_host_count` to this port",
    "dst_host_diff_srv_rate": "Distinct other ports in `dst_host_count`, divided by that count",
    "dst_host_same_src_port_rate": "Fraction of `dst_host_count` that reused this source port",
    "dst_host_serror_rate": "Fraction of `dst_host_count` with a SYN error",
    "dst_host_rerror_rate": "Fraction of `dst_host_count` that was rejected",
    "dst_host_srv_count": "Recent connections to this target and port, up to 100",
    "dst_host_srv_diff_host_rate": "Fraction of `dst_host_srv_count` from other sources",
    "dst_host_srv_serror_rate": "Fraction of `dst_host_srv_count` with a SYN error",
    "dst_host_srv_rerror_rate": "Fraction of `dst_host_srv_count` that was rejected",
    "src_count": "Connections from this source within 2 s",
    "src_hosts": "Distinct targets among this source's last 100 connections",
    "src_services": "Distinct ports among this source's last 100 connections",
    "src_error_rate": "Fraction of this source's last 100 connections that failed",
    "regularity": "How evenly spaced this source's connections to this target and port are",
}
_DESCRIPTIONS = _CATEGORICAL_DESCRIPTIONS | _NUMERIC_DESCRIPTIONS | _WINDOW_DESCRIPTIONS


def _define_feature(number: int, name: str) -> Feature:
    description = _DESCRIPTIONS[name]
    if name in _CATEGORICAL_DESCRIPTIONS:
        return Feature(name, "category", number, description)
    if name in _NUMERIC_DESCRIPTIONS:
        return Feature(name, "number", number, description, minimum=0)
    minimum, maximum = (0, 1) if name.endswith(("_rate", "regularity")) else (1, WINDOW_SIZE)
    return Feature(name, "number", number, description, minimum, maximum, windowed=True)


TRAFFIC_FEATURES = tuple(
    _define_feature(number, name) for number, name in enumerate(_DESCRIPTIONS, 1)
)


def find_available_features(connections: ConnectionBatch) -> set[str]:
    """Return the feature names, except those whose column is absent or entirely unset."""
    return _DESCRIPTIONS.keys() - connections.absent_columns - connections.find_unset_columns()


def build_feature_table(
    connections: ConnectionBatch, window_features: FeatureColumns, schema: Schema
) -> Table:
    """Return one row for each connection, with the features of `schema` in its order.

    An unset count is NaN if its feature is optional, and otherwise zero.
    """
    columns = np.empty((len(schema.features), len(connections)))
    unseen_categories = {}
    for column, feature in zip(columns, schema.features, strict=True):
        if feature.kind == "category":
            strings = connections.get_string_column(feature.name)
            column[:], unseen_names = _encode_categories(strings, feature)
            if unseen_names:
                unseen_categories[feature.name] = unseen_names
        elif feature.name in window_features:
            column[:] = window_features[feature.name]
        else:
            column[:] = connections.get_numeric_column(feature.name)
            if not feature.optional:
                column[np.isnan(column)] = 0
    return Table(schema, columns.T.copy(), unseen_categories=unseen_categories)


def extend_categories(table: Table) -> Schema:
    """Return the table's schema with its unseen categories appended. Existing codes stay valid."""
    unseen = table.unseen_categories
    features = tuple(
        replace(feature, categories=feature.categories + unseen.get(feature.name, ()))
        for feature in table.schema.features
    )
    return replace(table.schema, features=features)


def _encode_categories(
    strings: Labels, feature: Feature
) -> tuple[NDArray[np.intp], tuple[str, ...]]:
    """Return each row's category code, and the categories that `feature` does not list."""
    # Zeek lists a connection's services in order of detection, so sort them.
    names = [",".join(sorted(name.lower().split(","))) or UNSET_CATEGORY for name in strings.names]
    unseen_names = tuple(sorted(set(names).difference(feature.categories)))
    code_by_name = {name: code for code, name in enumerate(feature.categories + unseen_names)}
    codes = np.array([code_by_name[name] for name in names], np.intp)
    return codes.take(strings.codes), unseen_names
