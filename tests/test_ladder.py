"""Every rung on ragged sizes, and the command that times them."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import whole_numbers

from experiments.ladder import __main__ as ladder
from experiments.ladder import climb
from experiments.ladder.rungs import LADDER, RUNGS, Rung, Settings, local_multiply
from experiments.stopwatch import Missing

RAGGED = [(1, 1, 1), (37, 53, 19), (16, 32, 16), (3, 130, 67), (65, 2, 1), (0, 3, 2), (2, 3, 0)]


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs the command. Returns its status and its rows."""
    monkeypatch.setattr(climb, "let_blas_rest", lambda: None)

    def run(flags):
        files = ["--json", str(tmp_path / "ladder.json"), "--image", str(tmp_path / "ladder.png")]
        status = ladder.main([*flags.split(), "--device", str(device), *files])
        return status, json.loads((tmp_path / "ladder.json").read_text())["rows"]

    return run


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.gpu) if x == "tensor-cores" else x for x in RUNGS],
)
def test_every_rung_is_exact_on_ragged_sizes(name, device):
    try:
        multiply = local_multiply(name, Settings(device, block_size=16))
    except Missing as reason:
        assert name == "tensor-cores"
        pytest.skip(str(reason))
    for m, n, k in RAGGED:
        a, b = whole_numbers((m, k)), whole_numbers((n, k), seed=1).T
        np.testing.assert_array_equal(multiply(a, b), a @ b, strict=True)


@pytest.mark.parametrize("name", ["ijk", "local-tiles"])
def test_float64_keeps_its_digits_in_an_odd_work_group(name, pocl_pair):
    a, b = np.random.default_rng(0).random((2, 23, 23))
    product = local_multiply(name, Settings(pocl_pair[0], work_group=5))(a, b)
    np.testing.assert_allclose(product, a @ b, rtol=1e-14)


def test_bad_requests_are_refused(pocl_pair):
    with pytest.raises(ValueError, match="there are ijk, "):
        local_multiply("fastest")
    with pytest.raises(ValueError, match=r"shapes \(2, 3\) and \(2, 3\)"):
        local_multiply("ijk")(np.ones((2, 3)), np.ones((2, 3)))
    with pytest.raises(TypeError, match="complex128"):
        local_multiply("ijk")(np.ones((2, 2), complex), np.ones((2, 2)))
    with pytest.raises(Missing, match="no tensor cores"):
        local_multiply("tensor-cores", Settings(pocl_pair[0]))
    with pytest.raises(Missing, match="items in a work-group"):
        local_multiply("flat", Settings(pocl_pair[0], work_group=1000))
    with pytest.raises(Missing, match="no OpenCL device 99"):
        local_multiply("flat", Settings(99))


def test_the_command_times_every_rung_and_replots(run, tmp_path):
    status, rows = run("--size 33 --device-size 50 --work-group 16 --repeats 1 --no-plot")

    assert status == 0
    assert {row["rung"] for row in rows if row["n"] == 33} == set(RUNGS)
    assert {row["rung"] for row in rows if row["n"] == 50} == set(RUNGS[RUNGS.index("blas") :])
    for row in (row for row in rows if row["rung"] != "tensor-cores"):
        assert row["status"] == "ok"
        assert ("kernel_seconds" in row) == LADDER[row["rung"]].on_device

    assert not (tmp_path / "ladder.png").exists()
    assert run("--replot") == (0, rows)
    assert (tmp_path / "ladder.png").exists()
    assert "| coalesced, group 16×16 |" in (tmp_path / "ladder.md").read_text(encoding="utf-8")


def test_flags_override_a_yaml_file(run, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("routines: tiled\nsize: 99\nblock_size: [4, 8]\n")
    _, rows = run(f"--config {config} --size 20 --no-plot")
    assert [(row["rung"], row["n"], row["block_size"]) for row in rows] == [
        ("tiled", 20, 4),
        ("tiled", 20, 8),
    ]


@pytest.fixture
def settings_from(tmp_path, monkeypatch):
    """The flags that the command would run with, given a YAML file's bytes."""

    def stop(arguments):
        raise StopIteration(vars(arguments))

    def settings_from(contents):
        (tmp_path / "config.yaml").write_bytes(contents)
        with pytest.raises(StopIteration) as stopped:
            ladder.main(["--config", str(tmp_path / "config.yaml")])
        return stopped.value.value

    monkeypatch.setattr(ladder, "_climb", stop)
    return settings_from


@pytest.mark.parametrize(
    "text", [b"json:", b"image: ~", b"json: ''", b"size: null", b"routines:\n-", b"# size: 5", b""]
)
def test_what_a_yaml_file_leaves_blank_has_its_default(settings_from, text):
    assert settings_from(text) == settings_from(b"size: 1000")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_are_taken_as_typed(settings_from, encoding):
    found = settings_from("size: 0100\r\njson: no\r\nimage: ~/é.png\r\n".encode(encoding))
    assert (found["size"], found["json"]) == (100, Path("no"))
    assert found["image"] == Path.home() / "é.png"


@pytest.mark.parametrize(
    "text",
    ["colour: red", "size: 0", "routines: [nope]", "- 1", "a: [", "json: {a: b}", "size:\nsize: 2"],
)
def test_a_bad_yaml_file_is_a_usage_error(run, tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        run(f"--config {tmp_path / 'config.yaml'}")


def test_a_wrong_answer_fails_the_run_and_gets_no_time(run, monkeypatch):
    monkeypatch.setitem(LADDER, "ikj", Rung(lambda settings: lambda a, b, c: None))
    status, rows = run("--routines blas ikj --size 20 --device-size 0 --no-plot")
    assert status == 1
    assert (rows[1]["status"], rows[1]["seconds"]) == ("wrong", None)
