import os
import signal
from dataclasses import asdict
from functools import partial
from pathlib import Path

import distributed
import numpy as np
import pytest

from picket.training.connections.options import TrainingOptions
from picket.training.connections.training import train_connection_model
from picket.training.core.archive import pack_archive
from picket.training.core.errors import InputError, PicketError
from picket.training.core.parallel import parallel_map, use_dask_scheduler
from picket.training.datasets.command_histories import generate_histories
from picket.training.datasets.kdd_records import generate_connections
from picket.training.masquerade.enrolment import enrol_histories

CLUSTER_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(n_workers=2, **CLUSTER_OPTIONS) as cluster:
        yield cluster


def test_cluster_trains_the_same_model_as_local_threads(cluster, sample_model):
    initial_task_count = cluster.scheduler.n_tasks
    with use_dask_scheduler(cluster.scheduler_address):
        model = train_connection_model(generate_connections(2000, seed=0), TrainingOptions())
    assert cluster.scheduler.n_tasks > initial_task_count + len(model.classes)
    assert pack_archive(model) == pack_archive(sample_model)


def test_cluster_enrols_the_same_profiles_as_local_threads(cluster):
    histories = generate_histories(command_count=1000)
    initial_task_count = cluster.scheduler.n_tasks
    with use_dask_scheduler(cluster.scheduler_address):
        profiles = enrol_histories(histories)
    assert cluster.scheduler.n_tasks > initial_task_count
    expected = enrol_histories(histories)
    np.testing.assert_equal(
        list(map(asdict, profiles.values())), list(map(asdict, expected.values()))
    )


def test_worker_exception_propagates_with_its_code_and_details(cluster):
    def reject_item(item):
        raise InputError("invalid item", code="invalid_item", item=item)

    with use_dask_scheduler(cluster.scheduler_address), pytest.raises(InputError) as error:
        list(parallel_map(reject_item, [1]))
    assert (error.value.code, error.value.details) == ("invalid_item", {"item": 1})


def test_task_of_a_killed_worker_is_retried(cluster, tmp_path):
    def add_offset(offset, marker_path: Path, item):
        if item == 10 and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return offset + item

    with use_dask_scheduler(cluster.scheduler_address):
        results = list(parallel_map(partial(add_offset, 100, tmp_path / "killed"), range(20)))
    assert (tmp_path / "killed").exists()
    assert results == list(range(100, 120))
    # Closing the cluster is slow while a worker is restarting.
    cluster.wait_for_workers(2)


def test_scheduler_without_workers_times_out():
    with (
        distributed.LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as empty_cluster,
        pytest.raises(PicketError) as error,
        use_dask_scheduler(empty_cluster.scheduler_address, timeout_seconds=2),
    ):
        pass
    assert error.value.code == "dask_no_workers"
