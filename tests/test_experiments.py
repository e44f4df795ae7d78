"""The tuning experiments and the timeline, shrunk until they run anywhere."""

import json

import numpy as np
import pytest

import hetmm
from experiments import command, headline, timeline
from experiments.loops import __main__ as loops
from experiments.records import IMAGES, RESULTS, Record
from experiments.tuning import __main__ as tuning
from experiments.tuning import bench, scaling
from hetmm.profiles import files


@pytest.fixture(autouse=True)
def _no_resting(monkeypatch):
    monkeypatch.setattr(bench, "let_blas_rest", lambda: None)
    monkeypatch.setattr("hetmm.tuning.sweep.let_blas_rest", lambda: None)


def test_every_experiment_measures_then_replots(device, tmp_path):
    folders = ["--results", str(tmp_path), "--images", str(tmp_path)]
    flags = f"--devices {device} --scale {1 / 128} --rounds 1 --no-plot"

    assert tuning.main([*flags.split(), *folders]) == 0
    assert not list(tmp_path.glob("*.png"))
    assert tuning.main(["--replot", *folders]) == 0

    records = {name: Record.read(tmp_path / f"{name}.json") for name in tuning.EXPERIMENTS}
    assert all((tmp_path / f"tuning-{name}.png").exists() for name in records)
    assert "named 2 times" in records["k1"].distinct("devices")[0]
    assert records["recursion"].distinct("leaves") == [512, 64, 8, 1]
    assert records["limited"].rows[0]["options"]["memory_limit"] == 1 << 20
    assert all(row["simulated"] for row in records["scaling"].rows)
    assert scaling.draw(records["scaling"]).get_suptitle().startswith("Simulated")


def test_one_failure_spares_the_rest_and_keeps_its_rows(tmp_path, monkeypatch, capsys):
    def broken(bench):
        yield {"n": 1}
        raise RuntimeError("out of memory")

    def sound(bench):
        yield {"n": 2}

    experiments = {x.__name__: tuning.Experiment(x, draw=None) for x in (broken, sound)}
    monkeypatch.setattr(tuning, "EXPERIMENTS", experiments)

    assert tuning.main(["--results", str(tmp_path), "--no-plot"]) == 1
    assert "out of memory" in capsys.readouterr().err
    assert Record.read(tmp_path / "broken.json").rows == [{"n": 1}]
    assert Record.read(tmp_path / "sound.json").rows == [{"n": 2}]


def test_with_no_device_earlier_results_are_left_alone(tmp_path, capsys):
    assert tuning.main(["k0", "--devices", "none", "--results", str(tmp_path)]) == 0
    assert "skipped" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_published_results_are_overwritten_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "DRAFTS", tmp_path)
    published = [
        RESULTS / "tuning/scaling.json",
        IMAGES / "tuning-scaling.png",
        IMAGES / "peers.png",
    ]
    before = [path.read_bytes() for path in published]
    monkeypatch.setattr(scaling, "_MOST_GPUS", 1)
    assert tuning.main(["scaling"]) == 0
    headline.main([])
    assert [path.read_bytes() for path in published] == before
    assert all((tmp_path / path.relative_to(command.ROOT)).exists() for path in published)

    told = tuning._parser().parse_args(["--publish", "--images", "elsewhere"])
    assert (told.results, str(told.images)) == (RESULTS / "tuning", "elsewhere")


def test_every_kind_of_loop_is_timed_and_checked(device, tmp_path):
    kinds = "products network with_lapack with_vectors after_blas"
    kinds += " new_shapes all_new_shapes gram thin"
    flags = ["--devices", str(device), "--seconds", "0.02", "--results", str(tmp_path), "--loops"]
    assert loops.main(["started", *flags, *(f"{x}:64:float32" for x in kinds.split())]) == 0
    assert loops.main(["processes", *flags, "new_shapes:64:float64"]) == 0
    assert len(Record.read(tmp_path / "started.json").where()) == 9
    assert Record.read(tmp_path / "processes.json").rows[0]["whole_process"] > 0


def test_a_variant_cannot_pass_on_the_answer_before_it():
    table = bench.Bench([], scale=1, rounds=1, profile="")
    problem = table.square(20)
    right = bench.Variant.planned(table.scheduler([]), problem)
    idle = bench.Variant(lambda: problem.out, on_blas=True, on_device=False)
    rows = table.compare(problem, {"right": right, "idle": idle})
    assert [row["status"] for row in rows] == ["ok", "wrong"]


def test_simulation_ignores_the_devices_that_are_here(monkeypatch):
    monkeypatch.setenv("HETMM_DEVICES", "")
    plan = scaling.imagined(files.find("a8-3850")).plan(6000, 6000, 6000)
    assert len(plan.leaves[0].engines) == 2


def test_the_timeline_draws_only_the_chosen_call(device, tmp_path):
    trace, image = tmp_path / "trace.json", tmp_path / "timeline.png"
    with hetmm.Scheduler([device], use_cpu=False, trace=trace) as scheduler:
        for n in (40, 50):
            scheduler.matmul(np.ones((n, n), "float32"), np.ones((n, n), "float32"))
        launches = scheduler.report.engines[0].launches

    call = timeline.read_call(trace, -1)
    assert call.label == "50 × 50 × 50"
    assert len(call.lanes[hetmm.devices()[device].name, "multiply"]) == launches
    assert timeline.main([str(trace), "--image", str(image)]) == 0
    assert image.exists()

    trace.write_text(json.dumps({"traceEvents": []}))
    with pytest.raises(SystemExit, match="2"):
        timeline.main([str(trace), "--image", str(image)])


def test_overlapping_spans_are_counted_once():
    assert timeline.busy_milliseconds([(0, 4), (1, 1), (3, 2), (8, 1)]) == 6


def test_the_links_time_is_accounted_for():
    lanes = {("card", "upload"): [(1, 2), (4, 3)], ("card", "download"): [(5, 3), (10, 2)]}
    parts = timeline.account(timeline.Call("", 15, lanes), "card")
    assert list(parts.values()) == [1, 5, 1, 3, 2, 3]
