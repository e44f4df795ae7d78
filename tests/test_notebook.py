"""The magics and the tables, in a real Jupyter kernel."""

import pytest
from processes import PATIENCE_SECONDS, ROOT
from support import needed


@pytest.fixture(scope="module")
def run(device, tmp_path_factory):
    """Runs a cell, and returns its status and what it displayed, by media type."""
    needed("ipykernel")
    folder = tmp_path_factory.mktemp("kernel")
    manager = needed("jupyter_client").KernelManager(
        transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "connection.json")
    )
    manager.start_kernel(cwd=ROOT, extra_arguments=[f"--ipython-dir={folder}"])
    client = manager.client()
    client.start_channels()

    def execute(cell):
        shown = {}
        reply = client.execute_interactive(
            cell,
            timeout=PATIENCE_SECONDS,
            output_hook=lambda message: shown.update(message["content"].get("data", {})),
        )
        return reply["content"], shown

    try:
        client.wait_for_ready(PATIENCE_SECONDS)
        reply, _ = execute(
            "%load_ext hetmm\nimport hetmm, numpy as np\na = np.ones((40, 40), 'f')\n"
            f"s = hetmm.configure(devices=[{device}], use_cpu=False)"
        )
        assert reply["status"] == "ok"
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_line_magic_names_cells_and_lines(run):
    reply, _ = run("x = 1\nb = a @ a")
    _, shown = run("%hetmm")
    place = f"Cell In[{reply['execution_count']}], line 2"
    assert place in shown["text/plain"]
    assert f">{place}</td>" in shown["text/html"]
    assert "Devices ran 0" not in shown["text/plain"]
    assert "ipykernel_" not in shown["text/plain"]


def test_the_cell_magic_tells_of_its_cell_alone_and_keeps_its_names(run):
    run("a @ a")
    reply, shown = run("%%hetmm\npass\nc = a[:7] @ a")
    assert shown["text/plain"].startswith("hetmm saw 1 product,")
    assert f"Cell In[{reply['execution_count']}], line 3" in shown["text/plain"]
    assert run("float(c[0, 0])")[1]["text/plain"] == "40.0"
    assert "7×40 @ 40×40" in run("%hetmm")[1]["text/plain"]


def test_a_cell_that_fails_is_a_failure(run):
    reply, _ = run("%%hetmm\na @ a\n1 / 0")
    assert (reply["status"], reply["ename"]) == ("error", "ZeroDivisionError")
    assert run("%hetmm --summary")[0]["ename"] == "UsageError"


@pytest.mark.parametrize("cell", ["hetmm.plan(99, 99, 99)", "hetmm.matmul(a, a); s.report"])
def test_plans_and_reports_display_as_tables(run, cell, device):
    name = run(f"print(end=''); hetmm.devices()[{device}].name")[1]["text/plain"].strip("'")
    html = run(cell)[1]["text/html"]
    assert "<table>" in html
    assert name in html
