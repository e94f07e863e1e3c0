"""Requests and log builders that the tests of /ingest share."""

from itertools import batched

ALL_STATUSES = ["open", "true", "false", "suppressed", "watching"]


def post_batch(api, body, status=200, headers=None, **query):
    """Post to /ingest. The model is `zeek`, unless `model` is another name or None."""
    parameters = {name: value for name, value in ({"model": "zeek"} | query).items() if value}
    response = api.post("/ingest", params=parameters, content=body, headers=headers)
    assert response.status_code == status, response.text
    return response.json()


def list_alerts(api, **query):
    return api.get("/alerts", params={"limit": 1000, **query}).json()["alerts"]


def list_comparable_alerts(api, sensor):
    """Return a sensor's alerts that are not withdrawn, without the fields that vary by run."""
    excluded = ("id", "sensor", "created_at", "updated_at", "revision")
    comparable = [
        {name: value for name, value in alert.items() if name not in excluded}
        for alert in list_alerts(api, sensor=sensor, status=ALL_STATUSES)
    ]
    return sorted(comparable, key=lambda alert: (alert["first_seen"], alert["summary"]))


def split_log(log, lines_per_batch):
    return list(
        map(b"".join, batched(log.splitlines(keepends=True), lines_per_batch, strict=False))
    )
