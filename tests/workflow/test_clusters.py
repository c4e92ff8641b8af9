"""Several ranks, many devices, and the limits that a scheduler sets."""

import errno
import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import lattice_flows as lf
from lattice_flows.device.memory import memory_limit
from lattice_flows.device.ranks import own_gpus
from lattice_flows.sampling.algorithms import default_chains
from lattice_flows.workflow.lock import locked
from lattice_flows.workflow.run import Run
from support import THEORY, TRAINED, arrays, assert_same_file, finish


def two_ranks(folder, preparation, *keys):
    """Start the command twice, each time after some Python that can see its `rank`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = ["run", *TRAINED, "sample.draws=4000", *keys, "--cores", 1, "--out", folder, "--coordinator", address]
    script = "import sys, time\nrank = {}\n{}\nfrom lattice_flows.cli import main\nmain()"
    lines = (
        [sys.executable, "-c", script.format(k, preparation), *map(str, [*words, "--processes", 2, "--rank", k])]
        for k in (0, 1)
    )
    return [subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for line in lines]


@pytest.mark.parametrize("signalled", [(0, 1), (1,)])
@pytest.mark.slow
def test_a_signal_during_the_join_ends_every_rank_with_status_75(tmp_path, signalled):
    slow_join = """
import lattice_flows.storage.joining as joining, lattice_flows.workflow.signals as signals
signals._GRACE_SECONDS = 1
joining.join = lambda *_, **__: (print("joining", file=sys.stderr, flush=True), time.sleep(300))"""
    ranks = two_ranks(tmp_path, slow_join)
    assert "joining\n" in ranks[0].stderr
    for k in signalled:
        ranks[k].send_signal(signal.SIGUSR1)
    assert all("the same command resumes" in finish(process, 75)[1] for process in ranks)


@pytest.mark.slow
def test_each_rank_writes_its_own_chains_and_one_process_can_go_on_from_that(tmp_path):
    staged, keys = tmp_path / "staged", ("sample.algorithm=flow", "sample.chains=5", "sample.draws=40000")
    stopping = """
import itertools, lattice_flows.workflow.job as job
polls = itertools.count(1)
job.Clock.poll = lambda *_, **__: (True, next(polls) == 14)"""
    for process in two_ranks(staged, stopping, *keys):
        finish(process, 75)
    shares = sorted(staged.glob("segments/*_chain3.h5"))
    assert len(shares) == len(list(staged.glob("segments/*"))) / 2 > 1
    assert [len(arrays(path)["observables/phi2"]) for path in shares] == [2] * len(shares)
    so_far = lf.load_ensemble(staged).observables["phi2"]
    assert lf.info(staged).facts["draws"] == so_far.size

    shares[-1].rename(tmp_path / "lost")
    with pytest.raises(FileNotFoundError, match=shares[-1].name):
        lf.load_ensemble(staged)
    with pytest.raises(FileNotFoundError, match=shares[-1].name):
        lf.run(*TRAINED, *keys, out=staged, progress=False)
    (tmp_path / "lost").rename(shares[-1])
    for folder in (staged, tmp_path / "whole"):
        lf.run(*TRAINED, *keys, out=folder, progress=False)
    assert_same_file(staged / "ensemble.h5", tmp_path / "whole" / "ensemble.h5")
    np.testing.assert_array_equal(so_far, lf.load_ensemble(staged).observables["phi2"][:, : so_far.shape[1]])
    assert not (staged / "segments").exists()


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_others(tmp_path):
    failing = """
import lattice_flows.workflow.job as job
def fail(*_, **__):
    raise MemoryError("the device is out of memory")
if rank == 1:
    job.Clock.poll = fail"""
    errors = [finish(process, 1)[1] for process in two_ranks(tmp_path, failing)]
    assert errors[0].endswith("error: rank 1 failed: the device is out of memory\n")


@pytest.mark.slow
def test_hmc_resumes_bit_for_bit_on_devices_that_do_not_divide_the_chains(tmp_path):
    script = """
import itertools, sys, lattice_flows as lf
from lattice_flows.workflow.job import Clock
lf.use_all_cores(3)
words, count = [*sys.argv[2:], "sample.algorithm=hmc", "sample.draws=2000"], itertools.count(1)
lf.run(*words, out=sys.argv[1] + "/whole", progress=False)
Clock.poll = lambda *_, **__: (next(count) % 14 == 0,) * 2
for stops in itertools.count():
    try:
        lf.run(*words, out=sys.argv[1] + "/staged", progress=False)
        break
    except lf.Interrupted:
        pass
print(stops)"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path, *THEORY])) == 3
    assert_same_file(tmp_path / "whole" / "ensemble.h5", tmp_path / "staged" / "ensemble.h5")


@pytest.mark.parametrize(("draws", "chains"), [(640, 10), (10**5, 32), (10**6, 320), (10**8, 512)])
def test_many_devices_get_more_chains_only_while_those_stay_long(draws, chains):
    assert default_chains(draws, busy=512) == chains


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_NODEID=1", [0, 1, 2, 3]),
        ("SLURM_STEP_TASKS_PER_NODE=1", [0, 1, 2, 3]),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_LOCALID=2", [2]),
        ("CUDA_VISIBLE_DEVICES=4,5,6,7 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2 SLURM_LOCALID=1", [1, 3]),
        ("CUDA_VISIBLE_DEVICES=GPU-3a SLURM_STEP_TASKS_PER_NODE=4 SLURM_LOCALID=3", [0]),
        ("CUDA_VISIBLE_DEVICES=2,3 SLURM_STEP_TASKS_PER_NODE=2 SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=h100:2", [0, 1]),
        ("OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", [1, 3]),
        ("CUDA_VISIBLE_DEVICES=", None),
        ("JAX_LOCAL_DEVICE_IDS=2", None),
    ],
)
def test_the_tasks_of_a_node_share_all_its_gpus(environment, gpus):
    assert own_gpus(dict(word.split("=") for word in environment.split()), installed=4) == gpus


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(tmp_path, group, file):
    files = {
        "proc/self/cgroup": group,
        f"sys/fs/cgroup/{file}": "1000000\n",
        "sys/fs/cgroup/job/step/memory.max": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 10**6


@pytest.mark.parametrize("limit", ["SLURM_MEM_PER_NODE=1000", "SLURM_MEM_PER_CPU=250 SLURM_CPUS_ON_NODE=4"])
def test_a_run_beyond_slurms_allowance_is_refused(tmp_path, monkeypatch, limit):
    words = ["theory.shape=[512,512]", "sample.algorithm=hmc", "sample.chains=64", "sample.draws=640"]
    Run("phi4-20", words, tmp_path)
    for word in limit.split():
        monkeypatch.setenv(*word.split("="))
    with pytest.raises(MemoryError, match=r"this job may use 1\.05 GB"):
        Run("phi4-20", words, tmp_path)


def test_the_chains_states_do_not_pile_up_on_disk(tmp_path, monkeypatch):
    sizes = []

    def poll(*_, **__):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("segments/*.h5")))
        return True, False

    monkeypatch.setattr("lattice_flows.workflow.job.Clock.poll", poll)
    lf.run(
        *TRAINED, "sample.algorithm=mixed", "sample.draws=10000", "sample.fields=false", out=tmp_path, progress=False
    )
    assert len(sizes) > 40
    assert max(sizes) < 1.5 * (tmp_path / "ensemble.h5").stat().st_size


def test_a_folder_is_held_against_this_process_too_and_works_without_locks(tmp_path, monkeypatch):
    with locked(tmp_path), pytest.raises(OSError, match="another job"), locked(tmp_path):
        pass

    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    with pytest.warns(UserWarning, match="cannot be locked"), locked(tmp_path):
        pass


@pytest.mark.slow
def test_a_batch_that_was_halved_is_recorded_as_it_was_used(tmp_path, monkeypatch):
    words = (*THEORY, "train.steps=5", "train.batch=32768", "flow.width=8", "flow.depth=2", "sample.draws=2000")
    with monkeypatch.context() as patch:
        patch.setattr("lattice_flows.device.compiling.device_memory", lambda: 2 * 10**7)
        lf.run(*words, out=tmp_path, progress=False)
    used = lf.info(tmp_path).facts["train"]["batch"]
    assert 32 <= used <= 16384
    assert f"batch = {used}\n" in (tmp_path / "config.toml").read_text()
    assert lf.run(*words, out=tmp_path, progress=False).diagnostics["draws"] >= 2000
    with pytest.raises(ValueError, match=rf"train\.batch is {used} there and 65536 here"):
        lf.run(*words, "train.batch=65536", out=tmp_path)
