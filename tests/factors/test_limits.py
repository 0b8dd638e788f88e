"""The memory that is available, under each kind of cap."""

import sys

import psutil
import pytest

from pymc_lgs.errors import TooLargeError
from pymc_lgs.runtime import memory as limits


@pytest.mark.parametrize(
    ("membership", "root", "names"),
    [
        ("0::/jobs/one", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/\n4:memory:/jobs/one",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_cap_of_an_enclosing_control_group(tmp_path, monkeypatch, membership, root, names):
    (tmp_path / "membership").write_text(membership)
    for group, cap in (("jobs", "5000"), ("jobs/one", "max")):
        folder = tmp_path / root / group
        folder.mkdir(parents=True)
        (folder / names[0]).write_text(cap)
        (folder / names[1]).write_text("3000")
        (folder / "memory.stat").write_text(f"anon 2500\n{names[2]} 500\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert limits.available_bytes() == 2500


@pytest.mark.skipif(sys.platform != "linux", reason="the fields are Linux's")
@pytest.mark.parametrize(("capped", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_cap_on_the_process(monkeypatch, capped, field):
    resource = pytest.importorskip("resource")
    cap = getattr(psutil.Process().memory_info(), field) + 2 * 10**8
    caps = {getattr(resource, capped): (cap, cap)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: caps.get(kind, (-1, -1)))
    with pytest.raises(
        TooLargeError, match=r"It needs 0\.8 GB, and 0\.2 GB are available\. Do less"
    ):
        limits.require_memory(1e8, "It", "Do less.")
