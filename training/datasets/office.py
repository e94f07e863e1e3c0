"""Generates the Zeek logs of an office network, with attacks of known kind and source.

The benign traffic includes common causes of false alarms: NTP, update checks, push connections,
polling, backups, video calls, antivirus DNS look-ups, passive FTP, retries to a failed server and
background scans from the Internet.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

MINUTE, HOUR, DAY = 60, 3600, 86_400
MONDAY = 1_780_272_000
"""2026-06-01 00:00 UTC."""
ATTACK_LABELS = (
    *("port_scan", "host_sweep", "flood", "brute_force"),
    *("beacon", "long_connection", "exfiltration", "dns_tunnel"),
)
RESOLVER, FILE_SERVER, MONITOR, WEB_SERVER, FAILED_SERVER = (f"10.0.0.{n}" for n in range(2, 7))
SITE_COUNT = 3000


@dataclass(frozen=True, slots=True)
class Attack:
    """An attack in a generated log: its alert label, its source host, and its parameters."""

    label: str
    source: str
    parameters: dict[str, float]


class Office:
    """Accumulates an office's traffic. The constructor generates the benign connections."""

    def __init__(self, host_count: int, day_count: int, seed: int, start: float = MONDAY) -> None:
        self.hosts = [f"10.0.{1 + index // 250}.{1 + index % 250}" for index in range(host_count)]
        self.attacks: list[Attack] = []
        self.start, self.end = start, start + day_count * DAY
        self._rng = np.random.default_rng(seed)
        self._frames_by_log: dict[str, list[pl.DataFrame]] = {"conn": [], "dns": [], "ssl": []}
        self._connection_count = 0
        self._site_addresses = self._draw_public_addresses(SITE_COUNT)
        self._service_addresses = self._draw_public_addresses(10)
        self._laptops = set(self.hosts[::2])
        for host in self.hosts:
            self._add_workstation(host)
        self._add_servers()

    def add_attack(self, label: str, source: str) -> None:
        """Add an attack from `source`, with parameters drawn at random."""
        start = self.start + self._rng.uniform(0, 0.5) * (self.end - self.start)
        add_traffic = {
            "port_scan": self._add_port_scan,
            "host_sweep": self._add_host_sweep,
            "flood": self._add_flood,
            "brute_force": self._add_brute_force,
            "beacon": self._add_random_beacon,
            "long_connection": self._add_long_connection,
            "exfiltration": self._add_upload,
            "dns_tunnel": self._add_dns_tunnel,
        }[label]
        self.attacks.append(Attack(label, source, add_traffic(source, start)))

    def add_beacon(self, source: str, start: float, period: float, jitter: float) -> None:
        """Add connections every `period` seconds, varied uniformly by the fraction `jitter`."""
        count = int(min((self.end - start) / period, 20_000))
        times = start + np.cumsum(period * self._rng.uniform(1 - jitter, 1 + jitter, count))
        times = self._filter_online_times(source, times)
        style = self._rng.choice(["address", "name", "unanswered"], p=[0.45, 0.4, 0.15])
        addresses = self._draw_public_addresses(3 if style == "name" else 1)
        targets = self._rng.choice(addresses, len(times))
        if style == "unanswered":
            self._add_probes(times, source, targets, 443)
        else:
            name = f"api.{self._draw_dns_label(8)}.example" if style == "name" else None
            sizes = self._rng.integers(500, 620, len(times))
            self._add_connections(times, source, targets, 443, sizes, 2 * sizes, name=name)

    def build_logs(self) -> dict[str, pl.DataFrame]:
        """Return the conn, dns and ssl logs under Zeek's column names, sorted by time."""
        return {
            name: pl.concat(frames).filter(pl.col("ts") < self.end).sort("ts", "uid")
            for name, frames in self._frames_by_log.items()
        }

    def _add_workstation(self, host: str) -> None:
        rng = self._rng
        page_times = self._draw_business_hour_times(40)
        times = np.repeat(page_times, 4) + rng.exponential(1, 4 * len(page_times))
        sites = np.repeat(rng.zipf(1.3, len(page_times)) % SITE_COUNT, 4)
        names = [f"www.site{site}.example" for site in sites]
        sent, received = rng.lognormal(7.3, 1, len(times)), rng.lognormal(10, 2, len(times))
        self._add_connections(
            times, host, self._site_addresses[sites], 443, sent, received, name=names
        )
        self._add_queries(times[::4] - 0.1, host, names[::4], self._site_addresses[sites[::4]])
        times = self._draw_business_hour_times(20)
        self._add_connections(times, host, FILE_SERVER, 445, 3000, rng.lognormal(9, 2, len(times)))

        ntp_server, update_server, push_server, call_server, storage_server = (
            self._service_addresses[:5]
        )
        self._add_connections(
            self._draw_periodic_times(host, 1024), host, ntp_server, 123, 48, 48, protocol="udp"
        )
        times = self._draw_periodic_times(host, HOUR)
        self._add_connections(
            times, host, update_server, 443, 900, 4000, name="check.updates.example"
        )
        push_start_times = np.arange(self.start + 8 * HOUR, self.end, DAY)
        self._add_connections(
            push_start_times, host, push_server, 5228, 9000, 9000, duration=10 * HOUR
        )
        times = self._draw_business_hour_times(0.5)
        self._add_connections(
            times, host, call_server, 3478, 4e8, 5e8, protocol="udp", duration=HOUR
        )
        times = self._draw_business_hour_times(1)
        sizes = np.minimum(rng.lognormal(15, 2, len(times)), 8e8)
        self._add_connections(
            times, host, storage_server, 443, sizes, 9000, name="upload.storage.example"
        )
        for index, address in enumerate(self._service_addresses[5:]):
            if rng.random() < 0.3 / (index + 1):
                times, name = (
                    self._draw_periodic_times(host, 300),
                    f"poll.application{index}.example",
                )
                self._add_connections(times, host, address, 443, 700, 1500, name=name)
        times = self._draw_business_hour_times(15)
        self._add_queries(times, host, [f"{self._draw_dns_label(32)}.av.example" for _ in times])
        if rng.random() < 0.1:
            self._add_probes(self._draw_periodic_times(host, 600), host, FAILED_SERVER, 8443)
        if rng.random() < 0.05:
            times = self._draw_business_hour_times(10)
            ports = rng.integers(49152, 65536, len(times))
            self._add_connections(times, host, FILE_SERVER, ports, 0, 50_000)

    def _add_servers(self) -> None:
        rng = self._rng
        for host in self.hosts:
            times = np.arange(self.start + rng.uniform(0, 60), self.end, HOUR)
            online_times = self._filter_online_times(host, times)
            self._add_connections(online_times, MONITOR, host, 161, 90, 200, protocol="udp")
            self._add_probes(np.setdiff1d(times, online_times), MONITOR, host, 161, protocol="udp")
        times = np.arange(self.start, self.end, 5 * MINUTE)
        self._add_connections(times, MONITOR, FILE_SERVER, 22, 2800, 3500)
        backup_times = np.arange(self.start + 2 * HOUR, self.end, DAY / 2)
        sizes = rng.uniform(2e9, 3e9, len(backup_times))
        backup_server = self._draw_public_addresses(1)[0]
        self._add_connections(
            backup_times, FILE_SERVER, backup_server, 22, sizes, 4e5, duration=1500
        )
        count = int(5 * len(self.hosts) * (self.end - self.start) / DAY)
        times, clients = (
            rng.uniform(self.start, self.end, count),
            self._draw_public_addresses(count),
        )
        self._add_connections(times, clients, WEB_SERVER, 443, 900, rng.lognormal(10, 1, count))
        self._add_probes(times + 30, clients[::-1], WEB_SERVER, rng.integers(1, 9000, count))

    def _add_port_scan(self, source: str, start: float) -> dict[str, float]:
        count, seconds = int(self._draw_log_uniform(30, 5000)), self._draw_duration(5, start)
        ports = self._rng.permutation(max(count, 1024))[:count] + 1
        self._add_probes(start + np.linspace(0, seconds, count), source, FILE_SERVER, ports)
        return {"ports": count, "seconds": seconds}

    def _add_host_sweep(self, source: str, start: float) -> dict[str, float]:
        count, seconds = int(self._draw_log_uniform(60, 3000)), self._draw_duration(5, start)
        internal = [f"10.{1 + index // 250}.0.{1 + index % 250}" for index in range(count)]
        targets = internal if self._rng.random() < 0.6 else self._draw_public_addresses(count)
        port = self._rng.choice([22, 23, 443, 445, 3389])
        self._add_probes(start + np.linspace(0, seconds, count), source, targets, port)
        return {"targets": count, "seconds": seconds}

    def _add_flood(self, source: str, start: float) -> dict[str, float]:
        count, rate = int(self._draw_log_uniform(3000, 20_000)), self._draw_log_uniform(30, 2000)
        target = self._draw_public_addresses(1)[0]
        self._add_probes(start + np.arange(count) / rate, source, target, 80)
        return {"connections": count, "rate": rate}

    def _add_brute_force(self, source: str, start: float) -> dict[str, float]:
        count, interval = int(self._draw_log_uniform(30, 1000)), self._draw_log_uniform(0.5, 60)
        times = start + np.cumsum(interval * self._rng.uniform(0.5, 1.5, count))
        is_spraying = self._rng.random() < 0.3
        targets = self._rng.choice(self.hosts, count) if is_spraying else WEB_SERVER
        port = self._rng.choice([21, 22, 3389, 5900])
        sizes = self._rng.integers(1200, 1400, count)
        self._add_connections(times, source, targets, port, sizes, 1850, duration=3)
        return {"attempts": count, "interval": interval}

    def _add_random_beacon(self, source: str, start: float) -> dict[str, float]:
        period = self._draw_log_uniform(10, min(4 * HOUR, (self.end - start) / 50))
        jitter = self._rng.uniform(0, 0.5)
        self.add_beacon(source, start, period, jitter)
        return {"period": period, "jitter": jitter}

    def _add_long_connection(self, source: str, start: float) -> dict[str, float]:
        seconds = self._draw_duration(8 * HOUR, start)
        target, port = self._draw_public_addresses(1)[0], self._rng.choice([22, 443, 4444])
        self._add_connections([start], source, target, port, 2e5, 3e5, duration=seconds)
        return {"seconds": seconds}

    def _add_upload(self, source: str, start: float) -> dict[str, float]:
        size, count = self._draw_log_uniform(2e8, 1e10), int(self._draw_log_uniform(1, 300))
        times = start + self._rng.uniform(0, self._draw_duration(MINUTE, start), count)
        target = self._draw_public_addresses(1)[0]
        self._add_connections(times, source, target, 443, size / count, 5000, duration=1200 / count)
        return {"bytes": size, "connections": count}

    def _add_dns_tunnel(self, source: str, start: float) -> dict[str, float]:
        count, length = int(self._draw_log_uniform(150, 5000)), int(self._rng.integers(25, 60))
        times = start + self._rng.uniform(0, self._draw_duration(MINUTE, start), count)
        domain = f"{self._draw_dns_label(7)}.example"
        self._add_queries(
            times, source, [f"{self._draw_dns_label(length)}.{domain}" for _ in times]
        )
        return {"queries": count, "length": length}

    def _add_probes(
        self,
        times: ArrayLike,
        source: ArrayLike,
        target: ArrayLike,
        port: ArrayLike,
        protocol: str = "tcp",
    ) -> None:
        self._add_connections(
            times, source, target, port, 0, 0, protocol=protocol, state="S0", duration=0
        )

    def _add_queries(
        self, times: ArrayLike, source: str, names: Sequence[str], answers: ArrayLike = "-"
    ) -> None:
        rows = self._add_connections(
            times, source, RESOLVER, 53, 45, 120, protocol="udp", duration=0.01
        )
        answers = np.broadcast_to(answers, len(rows))
        self._add_log_rows("dns", rows, query=names, answers=answers)

    def _add_connections(
        self,
        times: ArrayLike,
        source: ArrayLike,
        target: ArrayLike,
        port: ArrayLike,
        sent_bytes: ArrayLike,
        received_bytes: ArrayLike,
        *,
        protocol: str = "tcp",
        state: str = "SF",
        duration: float = 0.8,
        name: ArrayLike | None = None,
    ) -> pl.DataFrame:
        """Add one connection for each of `times`; the other arrays are broadcast to that length."""
        count = np.size(times)
        sent, received = (
            np.asarray(size).astype(np.int64) for size in (sent_bytes, received_bytes)
        )
        control_packet_count = 4 * (protocol == "tcp" and state == "SF")
        sent_packets = 1 + control_packet_count + sent // 1400
        received_packets = (state == "SF") * (1 + control_packet_count + received // 1400)
        columns = {
            "ts": np.asarray(times, np.float64).round(6),
            "uid": np.char.add("C", (self._connection_count + np.arange(count)).astype(str)),
            "id.orig_h": source,
            "id.orig_p": self._rng.integers(32768, 61000, count),
            "id.resp_h": target,
            "id.resp_p": port,
            "proto": protocol,
            "service": "-" if name is None else "ssl",
            "duration": np.round(duration * self._rng.uniform(0.95, 1.05, count), 6),
            "orig_bytes": sent,
            "resp_bytes": received,
            "conn_state": state,
            "orig_pkts": sent_packets,
            "orig_ip_bytes": sent + 40 * sent_packets,
            "resp_pkts": received_packets,
            "resp_ip_bytes": received + 40 * received_packets,
        }
        rows = pl.DataFrame({key: np.broadcast_to(value, count) for key, value in columns.items()})
        self._connection_count += count
        if count:
            self._frames_by_log["conn"].append(rows)
        if name is not None:
            self._add_log_rows("ssl", rows, server_name=np.broadcast_to(name, count))
        return rows

    def _add_log_rows(self, log_name: str, connections: pl.DataFrame, **columns: Any) -> None:
        if len(connections):
            values = (pl.Series(name, column) for name, column in columns.items())
            self._frames_by_log[log_name].append(connections[:, :6].with_columns(values))

    def _draw_periodic_times(self, host: str, period: float) -> NDArray[np.float64]:
        times = np.arange(self.start + self._rng.uniform(0, period), self.end, period)
        return self._filter_online_times(host, times + self._rng.uniform(0, 0.5, len(times)))

    def _filter_online_times(self, host: str, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """If `host` is a laptop, keep only the `times` from 08:00 to 19:00."""
        hours = (times - self.start) % DAY / HOUR
        return times[(hours >= 8) & (hours < 19)] if host in self._laptops else times

    def _draw_business_hour_times(self, daily_count: float) -> NDArray[np.float64]:
        days = np.arange(self.start, self.end, DAY)
        days = np.repeat(days, self._rng.poisson(daily_count, len(days)))
        return np.sort(days + self._rng.uniform(8 * HOUR, 18 * HOUR, len(days)))

    def _draw_duration(self, min_seconds: float, start: float) -> float:
        return self._draw_log_uniform(min_seconds, max(min_seconds, min(2 * DAY, self.end - start)))

    def _draw_log_uniform(self, low: float, high: float) -> float:
        """Draw a number from `low` to `high`, uniformly on a log scale."""
        return float(np.exp(self._rng.uniform(np.log(low), np.log(high))))

    def _draw_dns_label(self, length: int) -> str:
        return self._rng.bytes(length).hex()[:length]

    def _draw_public_addresses(self, count: int) -> NDArray[np.str_]:
        """Draw addresses from 198.18.0.0/15, which is reserved for benchmarks."""
        numbers = self._rng.integers(0, [2, 256, 250], (count, 3))
        return np.array([f"198.{18 + high}.{middle}.{1 + low}" for high, middle, low in numbers])


def write_zeek_logs(logs: dict[str, pl.DataFrame], directory: Path) -> None:
    """Write each of `logs` to `directory` as NAME.log, in Zeek's TSV format."""
    for name, rows in logs.items():
        (directory / f"{name}.log").write_bytes(format_zeek_log(name, rows))


def format_zeek_log(name: str, rows: pl.DataFrame) -> bytes:
    """Return `rows` as the Zeek log `name`, in TSV."""
    header = f"#separator \\x09\n#path\t{name}\n" + "\t".join(["#fields", *rows.columns]) + "\n"
    body = rows.write_csv(separator="\t", include_header=False, null_value="-", float_precision=6)
    return (header + body).encode()
