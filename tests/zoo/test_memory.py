import psutil
import pytest

from untranspose.zoo.memory import memory_limit

MACHINE = psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "5000\n"}, 5000),
        ("0::/", {"memory.max": "max\n"}, MACHINE),
        ("0::/pod/job", {"pod/job/memory.max": "max\n", "pod/memory.max": "7000\n", "other/memory.max": "1"}, 7000),
        ("5:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "6000\n"}, 6000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, MACHINE),
        (None, {}, MACHINE),
    ],
)
def test_the_limit_of_a_container(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == expected


def test_a_job_on_a_cluster_gets_its_share_of_the_workers_limit(folder, add, cli):
    distributed = pytest.importorskip("distributed")
    add("a")
    unwatched = {f"distributed.worker.memory.{step}": False for step in ("target", "spill", "pause", "terminate")}
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        pytest.importorskip("dask").config.set(unwatched),
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, processes=False, memory_limit="40MB", **loopback
        ) as cluster,
    ):
        ended = cli("zoo", folder, "--scheduler", cluster.scheduler_address)
    assert ended.code == 1 and "went over the memory cap of 20 MB" in ended.out
