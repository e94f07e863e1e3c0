"""The detections in a flow table name its hosts."""

import numpy as np
import polars as pl
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.data.sources import Source
from picket.training.loading.tables import read_training_table
from picket.training.pipeline.files import analyse_files
from picket.training.tabular.columns import TableOptions


def build_flows(source, target, ports, durations):
    columns = {"Src IP": source, "Dst IP": target, "Dst Port": ports, "Flow Duration": durations}
    return pl.DataFrame(columns).with_columns(
        (1000 / pl.col("Flow Duration")).alias("Flow Byts/s"), Label=pl.lit("No Label")
    )


@pytest.mark.parametrize("dropped", [(), ("Dst Port",)])
def test_scan_with_infinite_rates_is_reported_with_its_hosts(dropped, tmp_path):
    rng = np.random.default_rng(0)
    baseline = build_flows("10.0.0.1", "10.0.0.2", [443] * 600, rng.uniform(100, 900, 600))
    source = Source.from_bytes("baseline", baseline.write_csv().encode())
    table, _ = read_training_table([source], TableOptions(drop=dropped))
    model = train_connection_model(table, TrainingOptions(map_size=4))
    scan = build_flows("10.0.0.66", "10.0.0.3", [22] * 200, np.zeros(200))
    scan.write_csv(tmp_path / "scan.csv")

    (detection,) = analyse_files([tmp_path / "scan.csv"], model=model).detections
    assert (detection.source, detection.target, detection.port) == ("10.0.0.66", "10.0.0.3", 22)
    assert detection.count == 200
