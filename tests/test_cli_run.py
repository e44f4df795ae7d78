"""`hetmm run` behaves as `python` does."""

import os
import signal
import subprocess
import sys

import pytest
from command_line import hetmm_command
from processes import PATIENCE_SECONDS, PYTHONPATH

INTROSPECT = """
import atexit, sys
def annotated(x: int): pass
size: int = 1
print(sys.modules["__main__"].__annotations__)
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__loader__), annotated.__annotations__, sys.stdout.errors)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
sys.exit(3)
"""

FILES = {
    "folder/__main__.py": INTROSPECT,
    "folder/script.py": INTROSPECT,
    "fails.py": "import warnings\nwarnings.warn('hm')\ndef f(): raise ValueError('no')\nf()",
    "typo.py": "x = (",
    "interrupted.py": "raise KeyboardInterrupt",
    "pool.py": """
import multiprocessing, numpy as np
def total(n): return (np.ones((n, n)) @ np.ones((n, n))).sum()
if __name__ == "__main__":
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(total, [2, 200]))
""",
    "broken/__init__.py": "import absent",
    "untidy.py": """
import os, sys, tempfile, numpy as np
np.ones((200, 200)) @ np.ones((200, 200))
with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as sys.stderr:
    os.chdir(folder)
""",
    "product.py": "import numpy as np\nprint((np.ones((5, 6), 'f') @ np.ones((6, 7), 'f')).sum())",
}


@pytest.fixture
def python(tmp_path):
    """Starts it in a folder of those files, and returns what awaits its status and output."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def start(line):
        process = subprocess.Popen(
            [sys.executable, *line.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": PYTHONPATH},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return lambda: (*process.communicate(timeout=PATIENCE_SECONDS), process.returncode)

    return start


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("folder/script.py --summary --de -m -- -h", 3),
        ("-m folder.script -h --devices", 3),
        ("-m folder x", 3),
        ("-mfolder.script -mx -c", 3),
        ("folder/script.py -mx", 3),
        (
            "-c s=__import__('sys');print(s.argv,s.path[0],sorted(globals()),__loader__) -h x",
            0,
        ),
        ("-c1/0", 1),
        ("folder", 3),
        ("fails.py", 1),
        ("typo.py", 1),
        ("interrupted.py", -signal.SIGINT),
        ("pool.py", 0),
    ],
)
def test_output_and_status_are_pythons(line, status, python):
    theirs, ours = python(line), python(f"-m hetmm run {line}")
    expected = theirs()
    assert ours() == expected
    assert expected[2] == status


@pytest.mark.parametrize(("line", "status"), [("absent.py", 2), ("-m absent.module", 1)])
def test_a_missing_program(line, status, python):
    _, errors, ending = python(f"-m hetmm run {line}")()
    assert ending == status
    assert errors.startswith("hetmm: error: ")
    assert "absent" in errors


def test_a_package_that_fails_to_import_gets_its_traceback(python):
    _, errors, status = python("-m hetmm run -m broken.module")()
    assert status == 1
    assert '__init__.py", line 1' in errors
    assert errors.endswith("No module named 'absent'\n")
    assert "run.py" not in errors


def test_no_program():
    hetmm_command("run --summary").assert_refused("name a script")
    hetmm_command("run -m -c pass").assert_refused("not both")


def test_the_summary_shows_kernels(device, python):
    out, errors, status = python(f"-m hetmm run --devices {device} --no-cpu --summary product.py")()
    assert (out, status) == ("210.0\n", 0)
    assert "Devices ran 1 kernel" in errors
    assert "  product.py:2\n" in errors
    assert "5×6 @ 6×7, float32" in errors
    assert "use_cpu=False" in errors


def test_the_summary_outlives_the_programs_folder_and_stderr(python):
    _, errors, status = python("-m hetmm run --summary untidy.py")()
    assert status == 0
    assert errors.startswith("hetmm saw 1 product")
    assert "untidy.py:3" in errors
