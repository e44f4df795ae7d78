"""Profile files, and which profile a device gets."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from machines import gpu, host, machine

import hetmm
from hetmm.engines import hardware
from hetmm.planning import planner
from hetmm.planning.shapes import Problem
from hetmm.profiles import files, lookup
from hetmm.profiles.kernels import USES, candidates
from hetmm.profiles.schema import Profile
from hetmm.scheduler import session_of

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The folder of the user's own profiles."""
    monkeypatch.setattr(files, "user_folder", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def card(pocl_pair):
    return dataclasses.replace(hardware.devices()[pocl_pair[0]], kind="gpu", driver="1.0")


@pytest.mark.parametrize("path", sorted(STORED.glob("profile-*.json")), ids=lambda path: path.name)
def test_every_released_format_opens_whole(path, tmp_path):
    stored = json.loads(path.read_text())
    assert stored["format_version"] == 1
    for vendor in stored["vendors"]:
        vendor.setdefault("architecture", "")
    for device in stored["devices"]:
        device.setdefault("address", "")
    files.save(files.load(path), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == stored
    assert hetmm.Scheduler(profile=path).plan(5000, 5000, 5000).leaves[0].strategy == "single"


def test_shipped_profiles_say_where_they_came_from():
    shipped = {profile.name: profile for profile in files.shipped()}
    assert all("Measured" in shipped[name].provenance for name in ("nvidia-h100", "nvidia-h200"))
    paper = shipped["a8-3850"]
    assert "not measured by us" in paper.provenance
    assert (paper.k0, paper.k1, paper.recursion_point) == (400, 3000, 6016)
    assert [hetmm.Device.capacity(device) for device in paper.devices] == [4305, 3008]


def test_lookup_widens_from_the_users_own_to_an_estimate(card):
    def source(*trusted, **fields):
        device = dataclasses.replace(card, **fields)
        return lookup.device_profile(device, trusted, files.shipped())[1]

    mine = Profile("mine", "", devices=(gpu("NVIDIA H200"),))
    assert source(mine, name="NVIDIA H200", vendor="NVIDIA Corporation") == "mine"
    assert source(name="NVIDIA H200", vendor="NVIDIA Corporation") == "nvidia-h200"
    assert source(name="NVIDIA H100 80GB HBM3", vendor="NVIDIA Corporation") == "nvidia-h100"
    assert source(mine, name="NVIDIA X", vendor="NVIDIA Corporation") == "vendors (NVIDIA)"
    assert source(mine, name="X", vendor="Nobody") == "estimate"


def test_of_shipped_hosts_with_one_name_the_faster_is_assumed():
    slower, faster = sorted(
        map(files.find, ("nvidia-h100", "nvidia-h200")),
        key=lambda profile: profile.host.float32_blas[-1].flops_per_second,
    )
    assert (slower.host.name, slower.host.cores) == (faster.host.name, faster.host.cores)
    found = lookup.host_profile(files.shipped(), slower.host.name, 16, 16, vector_bytes=64)
    assert found == (faster.host, faster.name)


def test_a_profile_made_for_another_driver_is_noticed(card):
    mine = Profile("mine", "", devices=(gpu(card.name, driver="0.9"),))
    with pytest.warns(UserWarning, match=r"driver 0\.9.*now has 1\.0.*hetmm tune"):
        profile, _ = lookup.device_profile(card, [mine], ())
    assert profile.link == mine.devices[0].link
    assert profile.memory_bytes == card.memory_bytes


def test_the_users_own_profile_is_used_unasked_and_its_pins_bind(own, pocl_pair):
    device = hetmm.devices()[pocl_pair[0]]
    here = session_of(hetmm.Scheduler([])).inventory.host_only.host
    files.save(Profile("mine", "", here, (gpu(device.name),), k0=300), own / "mine.json")
    with hetmm.Scheduler([device.index]) as scheduler:
        assert "mine" in str(scheduler.plan(49, 49, 49))
        for n, kind in ((299, "blas"), (300, "opencl")):
            scheduler.matmul(*[np.ones((n, n), "f")] * 2)
            assert [engine.kind for engine in scheduler.report.engines] == [kind]
    assert hetmm.Scheduler([device.index], k0=301).plan(300, 300, 300).leaves[0].strategy == "blas"


def spoil(fields, place, value):
    *path, last = place
    for key in path:
        fields = fields[key]
    if value is ...:
        del fields[last]
    else:
        fields[last] = value


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["format_version"], 2, "format_version is 2.*upgrade hetmm"),
        (["format_version"], ..., "format_version must be"),
        (["k0"], -1, "k0 must be"),
        (["recursion_point"], 0, "recursion_point must be"),
        (["recursion_piont"], 5, "recursion_piont is not a known field"),
        (["host", "cores"], "8", "host.cores must be"),
        (["host", "float32_blas"], [], "host.float32_blas must be"),
        (["devices", 0, "kind"], "tpu", r"devices\[0\].kind must be"),
        (["devices", 0, "link", "call_seconds"], ..., r"devices\[0\].link.call_seconds is missing"),
        (["devices", 0, "link", "call_seconds"], float("nan"), "link.call_seconds must be"),
        (["devices", 0, "kernels", 0, "name"], "magic", r"kernels\[0\].name must be"),
        (["devices", 0, "kernels", 0, "rates", 1, "size"], 1, "rates must be of rising sizes"),
    ],
)
def test_a_bad_field_is_named_with_its_file(tmp_path, place, value, message):
    path = tmp_path / "bad.json"
    files.save(Profile("bad", "", host(), (gpu(),)), path)
    fields = json.loads(path.read_text())
    spoil(fields, place, value)
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        hetmm.Scheduler(profile=path)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "na', b"[]", b"\xff\x00"])
def test_a_corrupt_profile_of_the_users_is_skipped_with_a_warning(own, content):
    (own / "broken.json").write_bytes(content)
    with pytest.warns(UserWarning, match="broken.json"):
        assert hetmm.Scheduler([]).plan(9, 9, 9).leaves
    with pytest.raises(ValueError, match=r"broken\.json"):
        hetmm.Scheduler(profile="broken")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'nope'.*a8-3850"):
        hetmm.Scheduler(profile="nope")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "mine.json"
    files.save(Profile("old", ""), path)

    def disk_full(_):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        files.save(Profile("new", ""), path)
    assert files.load(path).name == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_profile_from_before_a_kernel_existed_does_not_keep_it_from_running(pocl_pair):
    stored = files.load(STORED / "profile-1.json")
    hopper = {use: candidates(90, *kind) for use, kind in USES.items()}
    measured = stored.devices[0]
    fields = {"name": measured.name, "driver": measured.driver, "memory_bytes": 80 << 30}
    fields |= {"kind": "gpu", "max_buffer_bytes": 20 << 30, "shares_host_memory": False}
    device = dataclasses.replace(hetmm.devices()[pocl_pair[0]], kernels=hopper, **fields)
    profile, source = lookup.device_profile(device, [stored], files.shipped())
    assert source == stored.name
    assert set(map(repr, measured.kernels)) <= set(map(repr, profile.kernels))
    plan = planner.plan(machine(profile), Problem(32768, 32768, 32768, "float64", 8))
    assert plan.tiling.blockings[device.name].kernel == "wgmma-i8x15"


@pytest.mark.parametrize("name", ["nvidia-h100", "nvidia-h200"])
def test_products_of_half_a_millisecond_are_one_tile(name):
    """Each tile's commands are written anew for a new shape, which costs more than they overlap."""
    plan = hetmm.Scheduler(profile=name).plan(900, 900, 1024, "float32")
    (blocking,) = plan.tiling.blockings.values()
    assert blocking.kernel == "wgmma-bf16x6"
    assert min(blocking.shape.rows, blocking.shape.columns) >= 900
