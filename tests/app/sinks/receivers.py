"""Loopback receivers that reject whatever the real service's documented format does not allow."""

import email
import email.policy
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

SPLUNK_TOKEN = "12345678-1234-1234-1234-1234567890ab"
SPLUNK_KEYS = {"time", "host", "source", "sourcetype", "index", "fields", "event"}
MAX_SMTP_LINE_BYTES = 1000


@dataclass
class Post:
    headers: Message
    body: bytes
    received_at: float


def validate_splunk_request(headers, payload):
    if headers["Authorization"] != f"Splunk {SPLUNK_TOKEN}":
        return 403
    is_valid = (
        payload.get("event")
        and payload.keys() <= SPLUNK_KEYS
        and isinstance(payload.get("time", 0), int | float)
        and all(isinstance(payload.get(key, ""), str) for key in ("host", "source", "sourcetype"))
    )
    return 200 if is_valid else 400


def validate_slack_request(headers, payload):
    texts = [part.get("text", "") for part in (payload, *payload.get("attachments", []))]
    has_control_character = re.search(r"[<>]|&(?!amp;|lt;|gt;)", "".join(texts))
    return 200 if any(texts) and not has_control_character else 400


def validate_mattermost_request(headers, payload):
    return 200 if 0 < len(payload.get("text", "")) <= 16_383 else 400


def validate_discord_request(headers, payload):
    content = payload.get("content", "")
    return 204 if (content or payload.get("embeds")) and len(content) <= 2000 else 400


VALIDATORS_BY_PATH = {
    r"/services/collector/event": validate_splunk_request,
    r"/services/T\w+/B\w+/\w+": validate_slack_request,
    r"/hooks/\w+": validate_mattermost_request,
    r"/api/webhooks/\d+/\w+(\?.*)?": validate_discord_request,
    r"/t0ken": lambda headers, payload: 204,
}


class HttpHandler(BaseHTTPRequestHandler):
    """Responds with the next of the server's `statuses`, or else with the validator's status."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self._validate_request(body)
        status = self.server.statuses.pop(0) if self.server.statuses else status
        self.server.posts.append(Post(self.headers, body, time.monotonic()))
        self.server.may_respond.wait()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            if status == 429:
                self.send_header("Retry-After", "2")
            self.end_headers()
            if status == 200:
                self.wfile.write(b"ok")

    def _validate_request(self, body):
        if self.headers.get_content_type() != "application/json":
            return 415
        for pattern, validate_request in VALIDATORS_BY_PATH.items():
            if re.fullmatch(pattern, self.path):
                return validate_request(self.headers, json.loads(body))
        return 404

    def log_message(self, *arguments):
        pass


class SmtpHandler(StreamRequestHandler):
    """Enforces RFC 5321's command order, line endings and line length."""

    def handle(self):
        self.wfile.write(b"220 localhost\r\n")
        expected_commands = [b"EHLO", b"MAIL", b"RCPT", b"DATA"]
        while (command := self.rfile.readline()[:4].upper()) not in (b"QUIT", b""):
            if not expected_commands or command != expected_commands.pop(0):
                self.wfile.write(b"503 bad sequence of commands\r\n")
            else:
                self.wfile.write(self._read_message() if command == b"DATA" else b"250 ok\r\n")
        self.wfile.write(b"221 closing\r\n")

    def _read_message(self):
        self.wfile.write(b"354 send the message\r\n")
        lines = list(iter(self.rfile.readline, b".\r\n"))
        if any(len(line) > MAX_SMTP_LINE_BYTES or line[-2:] != b"\r\n" for line in lines):
            return b"500 invalid line\r\n"
        self.server.posts.append(
            email.message_from_bytes(b"".join(lines), policy=email.policy.SMTP)
        )
        return b"250 ok\r\n"


@contextmanager
def run_receiver(handler=HttpHandler):
    server_class = ThreadingTCPServer if handler is SmtpHandler else ThreadingHTTPServer
    with server_class(("127.0.0.1", 0), handler) as server:
        server.posts, server.statuses, server.may_respond = [], [], threading.Event()
        server.may_respond.set()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        server.url = f"http://{server.address}/t0ken"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_respond.set()
            server.shutdown()


def list_delivery_ids(receiver):
    return [post.headers["Picket-Delivery"] for post in receiver.posts]
