"""Lab runs on a real Dask cluster, whose workers have folders and caches of their own."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import distributed
import psutil
import pytest
from support import ROOT, fabrepro, wait_until

from fabrepro import backends
from fabrepro.backends.base import BackendOptions, Request
from fabrepro.backends.dask import worker, worker_pool
from fabrepro.backends.dask.backend import LabOnDask
from fabrepro.backends.lab import build, host
from fabrepro.backends.lab.backend import Lab
from fabrepro.core import environment
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.model import Study
from fabrepro.testbed.job import Command, Cost, Job, output_of
from fabrepro.testbed.topology import Topology

REPRODUCE = ["reproduce", "study.yaml", "--out", "record"]
IPERF3 = {"iperf3": ("--version",)}
ON_A_MAC = "import platform; platform.system = lambda: 'Darwin'; from fabrepro.cli.main import main; main()"
# This is the `dask` command, kept from importing pandas only to note its version.
DASK = "import sys; sys.modules['pandas'] = None; from dask.__main__ import main; main()"
# A worker would otherwise spend much of its time watching itself.
IDLE = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "1h",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "1h",
}


@dataclass
class Cluster:
    address: str
    folder: Path
    client: distributed.Client
    stack: ExitStack
    processes: dict = field(default_factory=dict)

    def give_tool(self, name, tool, script):
        (tools := self.folder / name / "bin").mkdir(parents=True, exist_ok=True)
        (tools / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tools / tool).chmod(0o755)

    def start(self, name, has_lab=False):
        """Start a worker. With `has_lab`, its cache has the kernel and the helpers."""
        (home := self.folder / name).mkdir(exist_ok=True)
        if has_lab:
            for built in (build.kernel_folder(), build.helpers_folder()):
                shutil.copytree(built, home / "cache" / built.relative_to(environment.cache()))
        argv = [sys.executable, "-c", DASK, "worker", self.address, "--name", name, "--host", "127.0.0.1"]
        argv += ["--no-nanny", "--nthreads", "1", "--local-directory", home]
        argv += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        settings = {"FABREPRO_CACHE": str(home / "cache"), "PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
        process = self.stack.enter_context(running(argv, cwd=home, env=os.environ | IDLE | settings))
        self.processes[name] = process
        wait_until(lambda: process.poll() is not None or name in self.names(), 0.2)

    def names(self):
        return {
            about["name"]: at for at, about in self.client.scheduler_info(n_workers=-1)["workers"].items()
        }

    def end(self, name):
        self.processes.pop(name).kill()
        wait_until(lambda: name not in self.names())

    def guests(self, name=""):
        found = []
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                if process.info["name"] == "linux" and process.cwd().startswith(str(self.folder / name)):
                    found.append(process)
        return found

    def sweep_folders(self):
        return list(self.folder.glob("*/*/worker-*/*/kernel0"))


@contextmanager
def running(argv, **options):
    with subprocess.Popen(argv, **{"stderr": subprocess.DEVNULL, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def scheduler(folder):
    """Start a scheduler in this process, which saves importing Dask again."""
    options = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=0, dashboard_address=None, silence_logs=50, **options) as own,
        distributed.Client(own, set_as_default=False) as client,
        ExitStack() as stack,
    ):
        yield Cluster(own.scheduler_address, folder, client, stack)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Start a cluster with two workers. A test that starts another must also end it."""
    with scheduler(tmp_path_factory.mktemp("cluster")) as started:
        started.start("first", has_lab=True)
        started.start("second")
        yield started


def job(key, *argv, **options):
    return Job(key, 1, Topology(()), {}, (Command("it", "", argv, **options),), 10, Cost(0))


def lease_on(address, folder, wait_s=60, jobs=None, **request):
    return LabOnDask(Lab(jobs), address, wait_s).acquire(Request(IPERF3, folder, folder, **request))


def stored(record):
    return {file.parent.name: json.loads(file.read_text()) for file in record.glob("runs/*/run.json")}


def measurements(record):
    files = [
        record / "runs.csv",
        record / "flows.csv",
        record / "verdicts.json",
        *record.glob("runs/*/*.out"),
    ]
    return {file.relative_to(record): file.read_bytes() for file in files}


def test_a_sweep_from_a_mac_outlasts_its_client_and_equals_a_local_one(cluster, record, finished_record):
    for key, run in stored(record).items():
        if run["repeat"] == 3:
            shutil.rmtree(record / "runs" / key)
    (record / "runs.csv").unlink()
    tmp_path, arguments = record.parent, [*REPRODUCE, "--scheduler", cluster.address]
    mac = [sys.executable, "-c", ON_A_MAC]
    options = {"cwd": tmp_path, "env": os.environ | {"FABREPRO_CACHE": str(tmp_path / "empty"), "PATH": ""}}

    with running([*mac, *arguments], **options) as client:
        before = len(stored(record))
        # Kill the client once it has stored a run, and has another in flight.
        wait_until(
            lambda: client.poll() is not None or (len(stored(record)) > before and cluster.guests()), 0.05
        )
        client.kill()
    assert client.returncode == -signal.SIGKILL
    kept = stored(record)
    assert len(kept) < len(stored(finished_record)) and cluster.sweep_folders()

    assert "Workers ready: 2" in fabrepro(*arguments, command=mac, **options).stderr
    runs = stored(record)
    assert kept.items() <= runs.items()
    assert measurements(record) == measurements(finished_record)
    assert not cluster.sweep_folders() and not (tmp_path / "empty").exists()
    manifests = [json.loads((folder / "record.json").read_text()) for folder in (record, finished_record)]
    for key in ("backend", "kernel", "versions", "hosts", "arguments"):
        assert manifests[0][key] == manifests[1][key]
    assert not any(cluster.address.encode() in content for content in worker.pack(record).values())


def test_a_worker_that_joins_with_another_iperf3_is_refused(cluster, tmp_path, capsys):
    cluster.give_tool("odd", "iperf3", "echo iperf 2.0")
    with lease_on(cluster.address, tmp_path) as lease:
        cluster.start("odd")
        address, stderr, rounds = cluster.names()["odd"], "", 0
        while "refused" not in stderr and (rounds := rounds + 1) < 50:
            for asked, _ in lease.execute([job(f"run{rounds}", "iperf3", "--version")], tmp_path):
                assert output_of(tmp_path / asked.key, "it").startswith(lease.facts.tools["iperf3"])
            stderr += capsys.readouterr().err
    cluster.end("odd")
    assert f"worker {address} on {socket.gethostname()} is refused: its iperf3 is 'iperf 2.0'" in stderr
    assert (
        f"this machine's is '{host.tool_versions(IPERF3)['iperf3']}'" in stderr
        and "Install the same" in stderr
    )


@pytest.mark.skipif(len(host.cores()) < 2, reason="it takes two cores")
def test_guests_of_two_workers_have_a_core_each_and_the_studys_files(cluster, tmp_path):
    (script := tmp_path / "script").write_text("#!/bin/sh\nseq 3000000 | tail -n 1\n")
    jobs = [job(f"run{n}", "in/script", is_users=True) for n in range(2)]
    with (
        lease_on(cluster.address, tmp_path, files={"in/script": script}) as lease,
        ThreadPoolExecutor() as pool,
    ):
        script.unlink()
        runs, seen = pool.submit(list, lease.execute(jobs, tmp_path)), set()

        def watch():
            with suppress(psutil.Error):
                seen.update(tuple(guest.cpu_affinity()) for guest in cluster.guests())
            return runs.done()

        wait_until(watch, 0.05)
    assert [output_of(tmp_path / ran.key, "it") for ran, _ in runs.result()] == ["3000000\n"] * 2
    assert sorted(map(len, seen)) == [1, 1]


def test_jobs_limits_the_runs_of_the_whole_cluster(cluster, tmp_path):
    with lease_on(cluster.address, tmp_path, jobs=1) as lease, ThreadPoolExecutor() as pool:
        runs = pool.submit(list, lease.execute([job(f"run{n}", "true") for n in range(3)], tmp_path))
        counts = set()
        wait_until(
            lambda: counts.add(sum(map(len, cluster.client.processing().values()))) or runs.done(), 0.05
        )
    assert len(runs.result()) == 3 and max(counts) == 1


def test_workers_that_lost_their_files_are_prepared_again(cluster, tmp_path):
    with lease_on(cluster.address, tmp_path) as lease:
        for kernel in cluster.sweep_folders():
            shutil.rmtree(kernel.parent)
        [(_, outcome)] = lease.execute([job("run", "true")], tmp_path)
    assert outcome.exit_statuses["it"] == 0


def test_a_result_cannot_leave_its_folder(cluster, tmp_path, capsys):
    def misbehave(on):
        from fabrepro.backends.dask import worker

        if on:
            worker.honest, worker.pack = worker.pack, lambda folder: {"../escaped": b"x"}
        else:
            worker.pack = worker.honest

    with lease_on(cluster.address, tmp_path, wait_s=0.01) as lease:
        cluster.client.run(misbehave, True)
        try:
            with pytest.raises(Failure, match="no usable worker"):
                list(lease.execute([job("run", "true")], tmp_path / "runs"))
        finally:
            cluster.client.run(misbehave, False)
    assert not list(tmp_path.iterdir()) and "would lie outside" in capsys.readouterr().err
    for name in (str(tmp_path / "escaped"), "a/../../escaped", ""):
        with pytest.raises(Failure, match="would lie outside"):
            worker.unpack({name: b"x"}, tmp_path / "run")


def test_workers_with_other_code_are_refused_at_once(cluster, tmp_path, capsys, monkeypatch):
    lab = LabOnDask(Lab(), cluster.address, like_workers=True)
    monkeypatch.setitem(worker.CODE_DIGESTS, "backends/lab/guest.py", "edited")
    with pytest.raises(Failure, match="no usable worker"), lab.acquire(Request(IPERF3, tmp_path)):
        pass
    assert capsys.readouterr().err.count("differs from this one in backends/lab/guest.py") == 2


def test_a_killed_worker_leaves_no_guest_and_its_run_goes_to_another(cluster, tmp_path, capsys, caplog):
    """Only the second worker has a program `work`, which never ends. That worker is gone afterwards."""
    cluster.give_tool("second", "work", "while :; do :; done")
    with lease_on(cluster.address, tmp_path) as lease:
        runs = lease.execute([job(f"run{n}", "work") for n in range(2)], tmp_path)
        outcomes = [next(runs)[1]]
        wait_until(lambda: cluster.guests("second"))
        assert lease.pool.cluster.busy() == [cluster.names()["second"]]
        cluster.end("second")
        outcomes += [outcome for _, outcome in runs]
    assert [(outcome.fault, outcome.exit_statuses["it"]) for outcome in outcomes] == [("", 127)] * 2
    gc.collect()
    assert "has gone" in capsys.readouterr().err and "never retrieved" not in caplog.text
    wait_until(lambda: not cluster.guests())


def test_a_late_worker_takes_the_run_of_the_last_one_that_died(cluster, tmp_path):
    """This is the last test on this cluster, since it ends every worker that the cluster began with."""
    if "second" in cluster.names():
        cluster.end("second")
    cluster.give_tool("first", "work", "while :; do :; done")
    with lease_on(cluster.address, tmp_path) as lease, ThreadPoolExecutor() as pool:
        runs = pool.submit(list, lease.execute([job("run", "work")], tmp_path))
        wait_until(lambda: cluster.guests("first"))
        cluster.end("first")
        cluster.start("late")
        [(_, outcome)] = runs.result()
    assert (outcome.fault, outcome.exit_statuses["it"]) == ("", 127)


def test_which_worker_the_others_must_be_like():
    usual = worker.Survey("a", {"iperf3": "3.12"}, "kernel", "helpers", "/cache/helpers")
    new, bare = replace(usual, tools={"iperf3": "3.18"}), replace(usual, kernel="", helpers="")
    assert worker_pool.most_typical([new, bare, usual], {}) is usual
    assert worker_pool.most_typical([usual, bare, new], {"iperf3": "3.18"}) is new
    assert worker_pool.most_typical([bare], {}) is None
    reference = worker_pool.Reference(usual, worker.Bundle([], {}, {}))
    assert worker_pool.mismatch(bare, reference) is None
    failure = worker_pool.mismatch(replace(usual, helpers="other"), reference)
    assert "another build than this machine's\n  Delete /cache/helpers there" in str(failure)


def test_no_worker_and_no_scheduler_are_no_hang(tmp_path, capsys, monkeypatch):
    with scheduler(tmp_path) as empty:
        with (
            pytest.raises(Failure, match=r"has no worker, after 0\.2 s"),
            lease_on(empty.address, tmp_path, 0.2),
        ):
            pass
        assert "Waiting up to 0.2 s" in capsys.readouterr().err
    monkeypatch.setattr("fabrepro.backends.dask.cluster._CONNECT_S", 0.2)
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{other.getsockname()[1]}"
        # First it refuses. Then it accepts and says nothing, as a stale tunnel does.
        for _ in range(2):
            with pytest.raises(Failure, match=f"reached at {address}: ."), lease_on(address, tmp_path):
                pass
            other.listen()


def test_a_scheduler_that_dies_in_mid_run_stops_the_sweep(tmp_path):
    with scheduler(tmp_path) as doomed, ThreadPoolExecutor() as pool:
        doomed.give_tool("only", "work", "while :; do :; done")
        doomed.start("only")
        with pytest.raises(Failure, match="no longer answers"), lease_on(doomed.address, tmp_path) as lease:
            pool.submit(lambda: (wait_until(doomed.guests), doomed.client.cluster.close()))
            list(lease.execute([job("run", "work")], tmp_path))


def test_a_local_cluster_listens_on_loopback_and_only_to_its_own(tmp_path):
    def listening():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        found = []
        for process in family:
            with suppress(psutil.Error):
                found += [port.laddr for port in process.net_connections() if port.status == "LISTEN"]
        return set(found)

    before = listening()
    with LabOnDask(Lab(jobs=1), "local").acquire(Request(IPERF3, tmp_path, tmp_path)) as lease:
        [(_, outcome)] = lease.execute([job("run", "true")], tmp_path)
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        assert lease.pool.cluster.address.startswith("tls://")
    assert outcome.exit_statuses["it"] == 0 and listening() <= before


@pytest.mark.parametrize(
    ("backend", "choice", "message"),
    [
        ("lab", {"scheduler": "locl"}, "tcp://HOST:PORT"),
        ("lab", {"scheduler": ""}, "tcp://HOST:PORT"),
        ("lab", {"scheduler": "127.0.0.1:99999"}, "tcp://HOST:PORT"),
        ("lab", {"scheduler": "tcp://me:secret@127.0.0.1:8786"}, "tcp://HOST:PORT"),
        ("lab", {"like_workers": True}, "name one with --scheduler"),
        ("ssh", {"scheduler": "local"}, "takes no --scheduler"),
    ],
)
def test_bad_options(backend, choice, message):
    with pytest.raises(BadInput, match=message) as refusal:
        backends.create(backend, BackendOptions(**choice), Study())
    assert "secret" not in str(refusal.value)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(Failure, match=r"(?s)needs distributed.*pip install"):
        LabOnDask(Lab(), "local").require_support()


@pytest.mark.parametrize(
    ("arguments", "needs_lab"), [("--scheduler localhost:8786", False), ("--yes --scheduler  'local'", True)]
)
def test_make_installs_dask_and_a_lab_only_for_a_local_cluster(arguments, needs_lab):
    argv = ["make", "--dry-run", "--always-make", "reproduce", "STUDY=s", f"ARGS={arguments}"]
    steps = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "requirements-remote.lock" in steps and ("fabrepro setup" in steps) == needs_lab
