"""`hetmm tune`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import hetmm_command
from support import launches, whole_numbers

import hetmm
from hetmm import cli
from hetmm.engines import hardware
from hetmm.errors import EngineFault
from hetmm.profiles import files, lookup
from hetmm.tuning import device as device_tuning
from hetmm.tuning import host, timing


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)


@pytest.fixture
def brief(monkeypatch, tmp_path):
    """Tuning at small sizes, for a user whose profiles are in the folder that this returns."""
    monkeypatch.setattr(files, "user_folder", lambda: tmp_path / "profiles")
    monkeypatch.setattr("hetmm.tuning.host._PACKED_BYTES", 32 << 20)
    monkeypatch.setattr("hetmm.tuning.host._SIZES", (16, 32))  # one thread, however busy the host
    monkeypatch.setattr("hetmm.tuning.device._SIZES", (128,))
    monkeypatch.setattr("hetmm.tuning.device._SUSTAINED_SECONDS", 0.01)
    trials = {None: ((64, 64, 64), (512, 128, 256)), 64: ((128, 128, 128),)}
    monkeypatch.setattr("hetmm.tuning.pipeline._TRIALS", trials)
    return tmp_path / "profiles"


def test_a_tuned_profile_is_saved_unpinned_and_then_used(brief, device, capsys):
    assert cli.main(["tune", "--devices", str(device), "--seconds", "1"]) == 0
    printed = capsys.readouterr()
    assert "fitting the cost model" in printed.err
    assert all(word in printed.out for word in ("K0", "K1", "Recursion point", "not pinned"))

    profile = files.load(brief / "default.json")
    assert (profile.k0, profile.k1, profile.recursion_point) == (None, None, None)
    (measured,) = profile.devices
    assert (measured.name, measured.driver) == (
        hetmm.devices()[device].name,
        hetmm.devices()[device].driver,
    )
    searched = {x.dtype for x in measured.kernels if x.name == "portable" and x.parameters}
    assert searched == {"float32", "float64"}
    with hetmm.Scheduler([device], use_cpu=False, tensor_cores=False) as scheduler:
        assert "Profile    default\n" in str(scheduler.plan(99, 99, 99))
        a = whole_numbers((99, 99))
        np.testing.assert_array_equal(scheduler.matmul(a, a + 1), a @ (a + 1))
        assert launches(scheduler)


def test_twins_are_each_measured_and_each_get_their_own_link(brief, pocl_pair, pretend):
    addresses = "0000:01:00.0", "0000:81:00.0"
    for index, address in zip(pocl_pair, addresses, strict=True):
        pretend(index, address=address)
    printed = hetmm_command("tune --seconds 1 --devices {},{}".format(*pocl_pair)).out
    assert all(address in printed for address in addresses)
    profile = files.load(brief / "default.json")
    assert profile.devices[0].link != profile.devices[1].link
    for index, measured in zip(pocl_pair, profile.devices, strict=True):
        found, _ = lookup.device_profile(hardware.devices()[index], [profile], files.shipped())
        assert found.link == measured.link


def test_thresholds_are_pinned_only_when_asked(brief, tmp_path):
    path = tmp_path / "pinned.json"
    flags = ["--devices", "none", "--seconds", "1", "--k0", "77", "-o", str(path)]
    assert cli.main(["tune", *flags, "--pin"]) == 0
    assert files.load(path).k0 == 77
    assert not brief.exists()


def test_an_unwritable_place_is_refused_before_measuring(tmp_path, capsys):
    assert cli.main(["tune", "-o", str(tmp_path)]) == 1
    assert capsys.readouterr().err == f"hetmm: error: cannot write a profile at {tmp_path}\n"


def test_the_search_discards_parameters_that_answer_wrongly():
    class Timers:
        def search_space(self, dtype):
            return [{"speed": speed} for speed in (1, 2, 9, 3, 1)]

        def for_kernel(self, name, dtype, parameters):
            if parameters["speed"] == 9:
                raise EngineFault("failed its self-check")
            return lambda n: 1 / parameters["speed"]

    assert device_tuning._search(Timers(), np.dtype("f"), 64, deadline=np.inf) == {"speed": 3}


def test_tune_says_where_it_saved_and_how_to_undo_that(brief, tmp_path):
    line, path = "tune --devices none --seconds 1", brief / "default.json"
    first = hetmm_command(f"{line} --pin --k0 77").out
    assert f"Saved {path}\nEvery later run uses it. To undo that, delete that file." in first

    assert f"rename {path}.old, the profile before, to default.json" in hetmm_command(line).out
    assert [profile.k0 for profile in files.users_own()] == [None]
    (brief / "default.json.old").replace(path)
    assert [profile.k0 for profile in files.users_own()] == [77]

    elsewhere = tmp_path / "node.json"
    assert f"--profile {elsewhere}" in hetmm_command(f"{line} -o {elsewhere}").out


def test_a_busy_machine_is_refused_and_keeps_its_profile(brief, monkeypatch):
    brief.mkdir()
    (brief / "default.json").write_text("as it was")
    monkeypatch.setattr("hetmm.tuning.host._SIZES", (64, 128, 256))
    seconds = iter(
        [0.01, 0.01, *[1e-5, 0.032] * 3]
    )  # the copying, then BLAS's threads wait for cores
    monkeypatch.setattr(timing, "median_seconds", lambda run, budget: next(seconds))
    outcome = hetmm_command("tune --devices none --seconds 1")
    assert outcome.status == 1
    assert "52.4 GFLOP/s at n = 64, but 131 MFLOP/s at n = 128" in outcome.err
    assert [path.read_text() for path in brief.iterdir()] == ["as it was"]


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize(("worked", "warned"), [(0.4, True), (0.95, False)])
def test_tune_warns_if_blas_had_to_share_its_core(worked, warned, brief, monkeypatch):
    monkeypatch.setattr("hetmm.tuning.host.perf_counter", iter([0, 1]).__next__)
    monkeypatch.setattr("hetmm.tuning.host.thread_time", iter([0, worked]).__next__)
    outcome = hetmm_command("tune --devices none --seconds 1")
    assert outcome.status == 0
    assert ("hetmm: warning: BLAS had a core for only" in outcome.err) == warned


@pytest.mark.parametrize(
    ("attempts", "kept"),
    [
        ([(50, 10, 90)], (50, 10, 90)),
        ([(50, 80, 10), (50, 80, 90)], (50, 80, 90)),
        ([(50, 1, 90), (50, 80, 1), (50, 80, 70)], (50, 80, 70)),
    ],
)
def test_rates_that_collapse_are_measured_again(attempts, kept):
    script = (rate for attempt in attempts for rate in attempt)
    rates = timing.rates(lambda n: 2 * n**3 / next(script), (1, 2, 4), np.inf, last_dip=2.5)
    assert tuple(rate.flops_per_second for rate in rates) == kept


def test_packing_far_below_one_core_is_measured_again_and_then_refused(brief, monkeypatch):
    seconds = iter([1.0, 0.01, 2**-7, 0.01, *[1.0, 2**-5] * 3])  # all the cores, and then one
    monkeypatch.setattr(timing, "median_seconds", lambda run, budget: next(seconds))
    assert host._packing_bytes_per_second(1) == 4.29e9
    with pytest.raises(ValueError, match="pack 32 MiB/s, but one copies 1 GiB/s"):
        host._packing_bytes_per_second(1)


def test_a_link_is_measured_until_two_timings_agree():
    estimate = files.shipped()[0].devices[0].link
    script = iter([(1, 50), (40, 50), (40, 3), (38, 4), *[(40, 50), (40, 5)] * 3])

    def link(_estimate):
        up, down = next(script)
        return replace(estimate, upload_bytes_per_second=up, download_bytes_per_second=down)

    found = device_tuning._measure_link(SimpleNamespace(link=link), estimate)
    assert (found.upload_bytes_per_second, found.download_bytes_per_second) == (40, 4)
    with pytest.raises(ValueError, match="no sense: downloads ran at 5 B"):
        device_tuning._measure_link(SimpleNamespace(link=link), estimate)


def test_a_sustained_rate_that_collapses_is_measured_again(brief, device):
    kernel = files.shipped()[0].devices[0].kernels[0]
    script = iter([100e9, 1e9, 80e9])

    def for_kernel(*_):
        return lambda n, launches=1: 2 * n**3 / next(script)

    timers, kernel = SimpleNamespace(for_kernel=for_kernel), replace(kernel, name="unsearched")
    [rate] = device_tuning._measure_kernel(timers, hetmm.devices()[device], kernel, 1).rates
    assert rate.flops_per_second == 80e9
