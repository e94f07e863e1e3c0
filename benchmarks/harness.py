"""The benchmark harness: measurements, timing, child processes, servers and HTTP load."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

import httpx
import psutil

from tests.processes import PICKET_EXECUTABLE, find_free_port, stop_process, wait_until

ROOT = Path(__file__).parent.parent
PEERS_DIRECTORY = ROOT / "benchmarks" / "peers"
BYTES_PER_MB = 2**20


@dataclass(frozen=True)
class Measurement:
    """One measured value, with an optional peer (the alternative it is compared with)."""

    name: str
    value: float
    unit: str
    peer: str = ""
    peer_value: float | None = None
    better: Literal["higher", "lower"] = "higher"
    target: float | None = None
    """A bound on `value`: a minimum if higher is better, otherwise a maximum."""
    target_ratio: float | None = None
    """The minimum for `ratio`."""
    peak_mb: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The improvement factor over the peer. Above 1, Picket is better."""
        if not self.peer_value or not self.value:
            return None
        ratio = self.value / self.peer_value
        return ratio if self.better == "higher" else 1 / ratio

    @property
    def meets_target(self) -> bool | None:
        sign = 1 if self.better == "higher" else -1
        checks = []
        if self.target is not None:
            checks.append(sign * self.value >= sign * self.target)
        if self.target_ratio is not None and self.peer_value is not None:
            checks.append(sign * self.value >= sign * self.peer_value * self.target_ratio**sign)
        return all(checks) if checks else None


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_mb: float
    stdout: str


@dataclass(frozen=True)
class LoadResult:
    requests_per_second: float
    p99_ms: float

    @classmethod
    def from_median(cls, runs: Sequence[LoadResult]) -> LoadResult:
        return cls(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


@dataclass(frozen=True)
class RunningServer:
    url: str
    pid: int
    ready_seconds: float

    def measure_memory_mb(self) -> float:
        """Return the current resident memory of the server and its child processes."""
        return sum(process.memory_info().rss for process in self._list_processes()) / BYTES_PER_MB

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Pause the server, because idle polling would slow another server on the same core."""
        processes = self._list_processes()
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.resume()

    def _list_processes(self) -> list[psutil.Process]:
        process = psutil.Process(self.pid)
        return [process, *process.children(recursive=True)]


@dataclass(frozen=True)
class Harness:
    """Runs and times the commands and servers of one topic, on a registry of its own."""

    data_directory: Path
    """The public data sets, laid out as for `picket demo --data`."""
    work_directory: Path
    """A temporary directory for this topic."""
    quick: bool
    """Whether to use minimal input sizes, as a smoke test."""

    @property
    def repeat_count(self) -> int:
        return 1 if self.quick else 3

    @property
    def round_count(self) -> int:
        """The number of rounds in which Picket and its peers run alternately."""
        return 1 if self.quick else 9

    @property
    def database_url(self) -> str:
        return f"sqlite:///{self.work_directory / 'registry.db'}"

    def time_call(self, function: Callable[[], object], repeat_count: int | None = None) -> float:
        """Return the median wall-clock time of `function`, in seconds."""
        durations = []
        for _ in range(repeat_count or self.repeat_count):
            start_time = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start_time)
        return statistics.median(durations)

    def run_process(self, *command: object) -> ProcessResult:
        """Run `command` and return its duration, peak memory and standard output.

        GNU time measures the peak, because a direct child would inherit this process's peak.
        """
        stdout_path, peak_path = self.work_directory / "stdout", self.work_directory / "peak"
        argv = ["time", "-f", "%M", "-o", str(peak_path), *map(str, command)]
        with stdout_path.open("wb") as stdout:
            start_time = time.perf_counter()
            completed = subprocess.run(
                argv,
                env=self._build_environment(),
                stdout=stdout,
                stderr=subprocess.PIPE,
                check=False,
            )
            seconds = time.perf_counter() - start_time
        if completed.returncode:
            sys.stderr.buffer.write(completed.stderr)
            completed.check_returncode()
        return ProcessResult(seconds, int(peak_path.read_text()) / 1024, stdout_path.read_text())

    def run_interleaved(
        self, *runs: Callable[[], ProcessResult], round_count: int | None = None
    ) -> list[ProcessResult]:
        """Call `runs` alternately, and return the result of median duration for each.

        Alternating exposes all of them to the same variation in machine speed.
        """
        by_round = [[run() for run in runs] for _ in range(round_count or self.round_count)]
        return [
            sorted(results, key=lambda result: result.seconds)[len(results) // 2]
            for results in zip(*by_round, strict=True)
        ]

    def run_picket(self, *arguments: object) -> ProcessResult:
        """Run `picket` on this topic's registry."""
        return self.run_process(PICKET_EXECUTABLE, *arguments)

    def run_peer(self, script: str, *arguments: object) -> ProcessResult:
        """Run a script from benchmarks/peers in the peers' virtual environment."""
        return self.run_process(get_peer_executable("python"), PEERS_DIRECTORY / script, *arguments)

    def create_auth_headers(self) -> dict[str, str]:
        """Create an admin key and return the headers that authenticate with it."""
        result = self.run_picket("keys", "create", f"bench-{time.time_ns()}", "--scope", "admin")
        return {"Authorization": f"Bearer {result.stdout.strip()}"}

    def start_picket_server(
        self, *arguments: object, single_core: bool = True
    ) -> AbstractContextManager[RunningServer]:
        """Run `picket serve` on this topic's registry. See `start_server`."""
        command = [PICKET_EXECUTABLE, "serve", "--port", "{port}", *arguments]
        return self.start_server(command, "/health/ready", single_core=single_core)

    @contextmanager
    def start_server(
        self,
        command: Sequence[object],
        ready_path: str,
        *,
        single_core: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> Iterator[RunningServer]:
        """Run `command`, and yield once a GET of `ready_path` succeeds.

        `{port}` in `command` or `env` is replaced by a free port. With `single_core`, the server
        is pinned to the first core.
        """
        port = str(find_free_port())
        url = f"http://127.0.0.1:{port}"
        argv = [str(argument).replace("{port}", port) for argument in command]
        extra_env = {name: value.replace("{port}", port) for name, value in (env or {}).items()}
        log_path = self.work_directory / f"server-{port}.log"

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{argv} exited:\n{log_path.read_text()}")
            try:
                return client.get(url + ready_path).is_success
            except httpx.TransportError:
                return False

        with log_path.open("w") as log, httpx.Client() as client:
            start_time = time.perf_counter()
            process = subprocess.Popen(
                [*(_build_affinity_prefix(0) if single_core else ()), *argv],
                env=self._build_environment() | extra_env,
                cwd=self.work_directory,
                stdout=log,
                stderr=log,
            )
            try:
                wait_until(is_ready)
                yield RunningServer(url, process.pid, time.perf_counter() - start_time)
            finally:
                stop_process(process)

    def run_load(
        self,
        url: str,
        bodies: Sequence[bytes],
        headers: Mapping[str, str] | None = None,
        *,
        connection_count: int = 16,
        seconds: int = 2,
        repeat_count: int | None = None,
    ) -> LoadResult:
        """POST `bodies` in round-robin order with wrk, pinned to the last core.

        Returns the medians of `repeat_count` runs, each lasting `seconds`. Raises RuntimeError
        if any request fails.
        """
        bodies_path = self.work_directory / "bodies"
        bodies_path.write_bytes(b"".join(b"%d\n%s" % (len(body), body) for body in bodies))
        all_headers = {"Content-Type": "application/json", **(headers or {})}
        httpx.post(url, content=bodies[0], headers=all_headers, timeout=60).raise_for_status()
        command = [
            *_build_affinity_prefix(-1),
            *("wrk", "-t1", f"-c{connection_count}", f"-d{1 if self.quick else seconds}s"),
            *("--timeout", "60s", "-s", ROOT / "benchmarks" / "post_round_robin.lua"),
            *(f"-H{name}: {value}" for name, value in all_headers.items()),
            *(url, "--", bodies_path),
        ]
        runs = [
            json.loads(self.run_process(*command).stdout.splitlines()[-1])
            for _ in range(repeat_count or self.repeat_count)
        ]
        if failure_count := sum(run["failures"] for run in runs):
            raise RuntimeError(f"{failure_count} requests to {url} failed")
        return LoadResult.from_median([LoadResult(run["rate"], run["p99_ms"]) for run in runs])

    def _build_environment(self) -> dict[str, str]:
        return os.environ | {
            "PICKET_DATABASE_URL": self.database_url,
            "PYTHONPATH": str(PEERS_DIRECTORY),
        }


def get_peer_executable(name: str, environment: str = "peers") -> Path:
    return ROOT / f".venv-{environment}" / "bin" / name


def _build_affinity_prefix(index: int) -> list[str]:
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[index])]
