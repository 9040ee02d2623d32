"""The default total leaves Triton room in /dev/shm, and fits the daemon's cgroup.

The /dev/shm is real. The cgroups are plain files, mounted where the daemon looks for the kernel's.
"""

import os

import pytest

from api.client import MIB, refused
from api.namespaces import SHM_OF, with_own_mounts
from api.routes import lane_only

RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V2 = "0::/slice/unit\n"
V1 = "5:cpu,cpuacct:/elsewhere\n4:memory:/slice/unit\n0::/\n"
V1_UNLIMITED = 2**63 - 4096


def v2(**limits):
    return {f"{place(name)}memory.max": limit for name, limit in limits.items()}


def v1(**limits):
    return {f"memory/{place(name)}memory.limit_in_bytes": limit for name, limit in limits.items()}


def place(name):
    return {"root": "", "parent": "slice/", "own": "slice/unit/", "aunt": "elsewhere/"}[name]


# What /proc/self/cgroup says, what /sys/fs/cgroup holds, /dev/shm's size, and the least of all.
CASES = {
    "v2": (V2, v2(own=64 * MIB, parent="max"), "1g", 64 * MIB),
    "v2, by an ancestor": (V2, v2(own=128 * MIB, parent=64 * MIB), "1g", 64 * MIB),
    "v2, in a container": ("0::/\n", v2(root=64 * MIB), "1g", 64 * MIB),
    "v2, above /dev/shm": (V2, v2(own=64 * MIB), "32m", 32 * MIB),
    "v1": (V1, v1(own=64 * MIB, root=V1_UNLIMITED, aunt=MIB), "1g", 64 * MIB),
    "v1, by an ancestor": (V1, v1(own=V1_UNLIMITED, parent=64 * MIB), "1g", 64 * MIB),
    "v1, in a container": (V1, v1(root=64 * MIB), "1g", 64 * MIB),
    "no cgroup files": (V2, {}, "32m", 32 * MIB),
    "/dev/shm above RAM": (V2, v2(own="max"), 4 * RAM, RAM),
    "/dev/shm without a size": (V2, v2(own="max"), 0, RAM),
}


@pytest.mark.parametrize("case", CASES)
def test_the_default_is_three_quarters_of_the_least(make_triton, make_daemon, tmp_path, case):
    membership, files, shm_size, least = CASES[case]
    (tmp_path / "membership").write_text(membership)
    (tmp_path / "tree").mkdir()
    for name, limit in files.items():
        file = tmp_path / "tree" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{limit}\n")
    wrapper = with_own_mounts(
        SHM_OF.format(shm_size),
        f"mount --bind {tmp_path}/tree /sys/fs/cgroup",
        f"mount --bind {tmp_path}/membership /proc/$$/cgroup",
    )
    daemon = make_daemon(make_triton(start=False), wrapper=wrapper)
    assert daemon.status()["memory"][0]["limit_bytes"] == least * 3 // 4


@lane_only
def test_clients_cannot_take_tritons_share_of_dev_shm(make_triton, make_daemon, connect):
    daemon = make_daemon(make_triton(start=False), wrapper=with_own_mounts(SHM_OF.format("16m")))
    client = connect(daemon)
    client.call("Lease", byte_size=12 * MIB)
    with refused("OUT_OF_MEMORY", "12 MiB", "limits.total.memory"):
        client.call("Lease", byte_size=1)
    shm = os.statvfs(f"/proc/{daemon.pid}/root/dev/shm")
    assert shm.f_bavail * shm.f_frsize > 3 * MIB
