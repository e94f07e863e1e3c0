import json
import re
from datetime import datetime
from ipaddress import ip_address

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack

from picket.app.cli.sinks import build_test_alert
from picket.app.core.settings import load_settings
from picket.app.sinks.configuration import load_sinks
from picket.training.core.errors import InputError
from tests.app.sinks.receivers import SPLUNK_TOKEN, SmtpHandler, run_receiver

LINK = "https://picket.example.test/#/alerts/41"
MARKUP = "<!channel> <@1> @everyone [x](http://a.test) <b>&\nSensor: forged\x1b"
ALERT_FIELDS = {"id": 41, "source": "192.0.2.11", "target": "db1", "port": 443, "sensor": "edge"}
ALERT = build_test_alert().model_copy(update=ALERT_FIELDS | {"summary": MARKUP, "user": MARKUP})
ECS_FIELD_PARSERS = {
    **dict.fromkeys(
        ("@timestamp", "event.start", "event.end", "event.created"), datetime.fromisoformat
    ),
    **dict.fromkeys(("source.ip", "destination.ip"), ip_address),
    **dict.fromkeys(("destination.port", "event.severity"), int.bit_length),
    **dict.fromkeys(
        (
            *("message", "ecs.version", "event.module", "event.dataset", "event.id", "event.url"),
            *("rule.name", "observer.product", "observer.type", "observer.name", "user.name"),
            *("source.address", "destination.address", "destination.domain"),
        ),
        str.encode,
    ),
    "event.kind": ["alert", "event", "signal"].index,
    "event.category": [["intrusion_detection"]].index,
    "event.type": [["allowed"], ["denied"], ["info"]].index,
    "related.ip": lambda addresses: list(map(ip_address, addresses)),
}
"""Each function raises if a value does not have the field's type or one of its allowed values."""


@pytest.fixture
def send_alert(write_sinks_file):
    def send_alert(options, alert=ALERT):
        write_sinks_file(f"sink = {{{options}}}")
        [configured_sink] = load_sinks(load_settings())
        [failure] = configured_sink.sink.send_alerts([alert])
        return failure

    return send_alert


@pytest.fixture(params=["slack", "discord", "mattermost"])
def chat_options(request, receiver, monkeypatch):
    # Apprise has no URL option for the hosts of Slack and Discord.
    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://{receiver.address}/services")
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://{receiver.address}/api/webhooks")
    url = {
        "slack": "slack://T000/B000/t0ken",
        "discord": "discord://1234/t0ken",
        "mattermost": f"mmost://{receiver.address}/t0ken",
    }[request.param]
    return f'type = "apprise", url = "{url}"'


def test_a_chat_message_has_a_link_and_no_active_markup(send_alert, chat_options, receiver):
    assert send_alert(chat_options) is None
    [post] = receiver.posts
    payload = json.loads(post.body)
    text = payload.get("content") or payload.get("attachments", [payload])[0]["text"]
    assert LINK in text
    assert "192.0.2.11" in text
    assert not re.search(r"<[!@b]|@everyone|\]\(|http://|\nSensor: forged|\x1b", text)


# Apprise itself waits and retries for Discord, which would take several seconds.
@pytest.mark.parametrize("chat_options", ["slack", "mattermost"], indirect=True)
def test_a_chat_failure_has_the_status_and_retry_after(send_alert, chat_options, receiver, caplog):
    receiver.statuses += [429] * 5
    failure = send_alert(chat_options)
    assert failure.retry_after_seconds == 2
    assert "429" in failure.message
    assert "t0ken" not in failure.message + caplog.text


def test_mail_has_a_subject_a_link_and_no_injected_html(send_alert):
    with run_receiver(SmtpHandler) as server:
        url = f"mailto://{server.address}?smtp=127.0.0.1&from=a@example.test&to=b@example.test"
        assert send_alert(f'type = "apprise", url = "{url}"') is None
    [message] = server.posts
    assert message["Subject"] == "Picket: sink_test (medium)"
    assert message["To"] == "b@example.test"
    content = message.get_body().get_content()
    assert LINK in content
    assert "<b>" not in content


def test_splunk_receives_an_event_envelope_and_its_token(send_alert, receiver):
    options = f'type = "splunk", url = "http://{receiver.address}/services/collector/event"'
    assert "403" in send_alert(options).message
    assert send_alert(f'{options}, headers.Authorization = "Splunk {SPLUNK_TOKEN}"') is None
    envelope = json.loads(receiver.posts[-1].body)
    assert envelope["event"] == ALERT.model_dump(mode="json") | {"link": LINK}
    assert envelope["host"] == "edge"


def test_http_sends_custom_headers_and_signs_only_with_a_secret(send_alert, receiver):
    options = f'type = "http", url = "{receiver.url}", headers.X-Api-Key = "abc"'
    assert send_alert(options) is send_alert(f'{options}, secret = "s"') is None
    assert ["Picket-Signature" in post.headers for post in receiver.posts] == [False, True]
    assert receiver.posts[0].headers["X-Api-Key"] == "abc"
    assert json.loads(receiver.posts[0].body)["link"] == LINK


def test_the_file_has_valid_ecs_lines_after_a_partial_write_and_rotation(send_alert, tmp_path):
    path = tmp_path / "alerts.ndjson"
    options = f'type = "file", path = "{path}"'
    path.write_text('{"partial')
    assert send_alert(options) is None
    _, line = path.rename(tmp_path / "rotated").read_text().splitlines()
    assert send_alert(options) is None
    assert path.read_text() == f"{line}\n"
    fields = {}
    for name, value in json.loads(line).items():
        if not isinstance(value, dict):
            fields[name] = value
        elif name != "picket":
            fields |= {f"{name}.{key}": item for key, item in value.items()}
    for name, value in fields.items():
        ECS_FIELD_PARSERS[name](value)
    assert (fields["message"], fields["event.url"]) == (MARKUP, LINK)
    assert (fields["source.ip"], fields["destination.address"]) == ("192.0.2.11", "db1")


@pytest.mark.parametrize(
    ("content", "expected_location"),
    [
        ('a = {type = "pager"}', "a:"),
        ('a = {type = "http", url = "t0ken"}', "a.url"),
        ('a = {type = "http", url = "http://127.0.0.1", headers.X = "t0ken\\n"}', "a.headers.X"),
        ('a = {type = "apprise", url = "unknown://t0ken"}', "a: url"),
        ('a = {type = "file", path = "relative"}', "a: path"),
        ('a = {type = "file", path = "/a", min_severty = "high"}', "a.min_severty"),
        ("a = t0ken", "line 1"),
    ],
)
def test_an_invalid_file_is_rejected_without_quoting_secrets(
    write_sinks_file, content, expected_location
):
    write_sinks_file(content)
    with pytest.raises(InputError) as raised:
        load_sinks(load_settings())
    assert raised.value.code == "invalid_sinks_file"
    assert expected_location in str(raised.value)
    assert "t0ken" not in str(raised.value)


def test_sinks_test_tries_every_sink_and_fails_if_any_does(
    cli, receiver, write_sinks_file, tmp_path
):
    write_sinks_file("")
    assert "PICKET_SINKS_FILE" in cli("sinks", "test", code=1).stderr
    valid_sink = f'hook = {{type = "http", url = "{receiver.url}", min_severity = "high"}}'
    write_sinks_file(valid_sink)
    assert cli("sinks", "test").stdout == "hook: delivered\n"
    write_sinks_file(f'log = {{type = "file", path = "{tmp_path}/missing/a"}}\n{valid_sink}')
    assert re.fullmatch("log: failed: .*\nhook: delivered\n", cli("sinks", "test", code=1).stdout)
