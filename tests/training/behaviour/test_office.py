from picket.training.behaviour.analysis import analyse_activity
from picket.training.data.sources import Source
from picket.training.datasets.office import ATTACK_LABELS, Office, write_zeek_logs
from picket.training.loading.sensor_data import read_sensor_data


def test_each_attack_in_an_office_is_named_and_nothing_else_alerts(tmp_path):
    office = Office(host_count=40, day_count=2, seed=0)
    for label, source in zip(ATTACK_LABELS, office.hosts, strict=False):
        office.add_attack(label, source)
    write_zeek_logs(office.build_logs(), tmp_path)

    activity = read_sensor_data([Source.from_path(tmp_path)]).build_activity()
    detections = analyse_activity(activity).detections

    alerts = [(found.label, found.source) for found in detections if found.severity != "low"]
    assert sorted(alerts) == sorted((attack.label, attack.source) for attack in office.attacks)
