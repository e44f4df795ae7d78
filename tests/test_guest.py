"""The process is the program's own: its signals, imports and environment are as without hetmm."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from processes import PATIENCE_SECONDS, PYTHONPATH, ROOT, Script
from support import needed, program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")

HANDLERS = """
import ctypes, os, signal

def handlers():
    actions = {x: (ctypes.c_size_t * 32)() for x in range(1, 32)}
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    return {number: action[0] for number, action in actions.items()}
"""


def python(folder, *words, **variables):
    """Its output, where it runs in that folder and succeeds with no complaint."""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": PYTHONPATH, **variables},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def write(folder, **modules):
    folder.mkdir(exist_ok=True)
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))


@pytest.fixture
def driver(tmp_path):
    """`driver(statement)` builds one that does that as it loads, and has no platform."""

    def build(statement):
        source, library = tmp_path / "driver.c", tmp_path / "driver.so"
        source.write_text(f"""
            #include <signal.h>
            #include <stdlib.h>
            #include <unistd.h>
            void *clGetExtensionFunctionAddress(const char *name) {{ return 0; }}
            static void swallow(int number) {{}}
            __attribute__((constructor)) static void load(void) {{ {statement} }}
        """)
        subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", library, source], check=True)
        (tmp_path / "vendors").mkdir()
        (tmp_path / "vendors" / "mock.icd").write_text(f"{library}\n")
        return {"OCL_ICD_VENDORS": tmp_path / "vendors", "OCL_ICD_FILENAMES": None}

    return build


def test_a_driver_that_is_used_leaves_every_handler(pocl_pair):
    Script(
        HANDLERS
        + textwrap.dedent("""
        caught = []
        signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
        before = handlers()
        assert launches(hetmm.Scheduler([pocl()], use_cpu=False))
        assert handlers() == before

        signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
        assert caught == [signal.SIGUSR1, signal.SIGTERM]
        """)
    ).assert_succeeds()


def test_a_handler_that_is_set_while_a_driver_loads_stays(driver, tmp_path):
    """It takes one signal, and goes on loading until the program has set another."""
    taken, seen = tmp_path / "taken", tmp_path / "seen"
    statement = f"""
        signal(SIGUSR1, swallow);
        symlink("/", "{taken}");
        for (int i = 0; i < 20000 && access("{seen}", F_OK); i++) usleep(1000);
    """
    Script(
        HANDLERS
        + textwrap.dedent(f"""
        import pyopencl, threading, time
        signal.signal(signal.SIGUSR1, print)
        before = handlers()
        (listing := threading.Thread(target=hetmm.devices)).start()
        while not os.path.exists("{taken}"):
            time.sleep(0.001)
        signal.signal(signal.SIGUSR2, print)
        open("{seen}", "w").close()
        listing.join()
        assert handlers() == before | {{signal.SIGUSR2: before[signal.SIGUSR1]}}
        """),
        **driver(statement),
    ).assert_succeeds()


def test_a_driver_that_aborts_leaves_the_work_to_blas(driver):
    Script(
        """
        assert hetmm.devices() == []
        assert not launches(hetmm.Scheduler(k0=0))
        assert "A driver ended" in hetmm.engines.hardware.why_no_devices()
        """,
        **driver("abort();"),
    ).assert_succeeds()


def test_drivers_are_loaded_only_where_one_has_been_used_and_memory_is_not_limited(
    tmp_path, pocl_pair
):
    def loads(steps, expected):
        check = f"assert ('libpocl' in open('/proc/self/maps').read()) == {expected}"
        Script(f"{steps}\n{check}", XDG_CACHE_HOME=tmp_path).assert_succeeds()

    loads("pocl()", False)
    loads("hetmm.engines.hardware.pinned_array(hetmm.devices()[pocl()], (9,), ONES.dtype)", True)
    loads("pocl()", True)
    loads("import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 40, -1)); pocl()", False)


def test_listing_takes_few_addresses_from_a_program_that_is_short_of_them(pocl_pair):
    Script(
        """
        import resource

        def size():
            return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

        before = size()
        resource.setrlimit(resource.RLIMIT_AS, (before + (200 << 20), -1))
        hetmm.devices()
        assert size() - before < 60 << 20
        """,
        OPENBLAS_NUM_THREADS=1,
    ).assert_succeeds()


def test_a_thread_that_cannot_start_hangs_nobody(monkeypatch):
    from hetmm.host import threads

    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("threading.Thread.start", refuse)
    assert threads.uninterrupted(abs, -1) == 1


@pytest.mark.parametrize("way", ["-m hetmm run job/main.py", "job/main.py"])
def test_the_program_gets_its_own_modules_and_hetmm_gets_none_of_them(way, tmp_path, pocl_pair):
    """Beside it lies a file for every module that NumPy itself does not need."""
    own = ["statistics", "email", "queue", "argparse", "logging", "json", "platformdirs"]
    before, after = own[::2], own[1::2]
    main = f"""
        import sys
        import {", ".join(before[:-1])}
        import numpy as np
        import hetmm
        scheduler = hetmm.configure(devices=[{pocl_pair[0]}], use_cpu=False)
        with hetmm.accelerate(scheduler):
            assert (np.ones((9, 9)) @ np.ones((9, 9)) == 9).all()
        assert scheduler.report.engines[0].launches
        import {", ".join([*after, before[-1]])}
        print([x.WHOSE for x in ({", ".join(own)})])
    """
    tried = "sys.addaudithook(lambda event, names: event == 'import' and print(names[0]))"
    needs = python(
        tmp_path, "-c", f"import sys; {tried}; import numpy; print(*sys.modules)"
    ).split()
    names = {*sys.stdlib_module_names, *(x.partition(".")[0] for x in sys.modules)}
    traps = {x: f"import os; os.write(2, b'{x} ran')" for x in names - {*needs, "__main__"}}
    del traps["hetmm"]
    write(tmp_path / "job", **traps | dict.fromkeys(own, "WHOSE = 'mine'") | {"main": main})
    assert python(tmp_path, *way.split()) == f"{['mine'] * len(own)}\n"


def test_a_library_that_hetmm_calls_finds_the_programs_modules(tmp_path):
    library = """
        import numpy as np
        class Store:
            shape, dtype = (2, 2), np.dtype(float)
            def __getitem__(self, box):
                import settings
                return np.full(self.shape, settings.VALUE)[box]
    """
    main = "import hetmm, stores; print(hetmm.matmul(stores.Store(), stores.Store())[0, 0])"
    write(tmp_path / "libraries", stores=library)
    write(tmp_path / "job", main=main, settings="VALUE = 3.0")
    path = os.pathsep.join([PYTHONPATH, str(tmp_path / "libraries")])
    assert python(tmp_path, "job/main.py", PYTHONPATH=path) == "18.0\n"


def test_a_wrong_option_ends_the_program_as_it_imports_numpy(tmp_path):
    write(tmp_path, main="import numpy; raise AssertionError")
    command = [sys.executable, "-m", "hetmm", "run", "--devices", "99", tmp_path / "main.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("hetmm: error: there is no device 99")


def test_importing_hetmm_leaves_numpy_to_the_program():
    code = "import sys, hetmm; print('numpy' in sys.modules, set(hetmm.__all__) <= {*dir(hetmm)})"
    assert python(ROOT, "-c", code) == "False True\n"


def test_a_module_whose_file_was_replaced_is_left_alone_and_named(tmp_path):
    original, other = (needed(f"scipy.linalg.{x}").__file__ for x in ("_fblas", "_flapack"))
    copy = Path(shutil.copy(original, tmp_path))
    Script(f"""
        import importlib.util, os, shutil, warnings
        import scipy.linalg.blas
        spec = importlib.util.spec_from_file_location("scipy.linalg._fblas", "{copy}")
        blas = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        for upgrade in "{original}", "{other}", os.devnull:
            os.replace(shutil.copy(upgrade, "{tmp_path}/new"), "{copy}")
            with warnings.catch_warnings(record=True) as caught, hetmm.accelerate() as acceleration:
                assert (blas.sgemm(1, ONES, ONES) == 300).all()
            assert "scipy.linalg._fblas alone: its file has been replaced" in acceleration.summary()
    """).assert_succeeds()


def test_lazily_bound_routines_stay_hooked():
    needed("scipy")
    Script("""
        import os
        sys.setdlopenflags(os.RTLD_LAZY)
        from scipy.linalg.blas import sgemm
        with hetmm.accelerate(hetmm.Scheduler([])) as acceleration:
            large = np.ones((820, 820), "float32")
            for a in ONES, large, ONES, large:
                assert (sgemm(1, a, a) == len(a)).all()
        assert "saw 2 products" in acceleration.summary()
        assert (sgemm(1, ONES, ONES) == 300).all()
    """).assert_succeeds()


def test_closed_schedulers_leave_no_generated_code(device):
    Script(f"""
        import linecache
        for _ in range(2):
            with hetmm.Scheduler([{device}], use_cpu=False) as scheduler:
                assert launches(scheduler)
        assert not [name for name in linecache.cache if name.startswith("<generated")]
    """).assert_succeeds()


@pytest.mark.parametrize("first", ["numpy", "scipy.linalg", "pyopencl", "hetmm.batch"])
def test_what_a_program_sets_before_its_imports_takes_effect(first, tmp_path, device):
    main = f"""
        import os, sys
        assert "numpy" not in sys.modules
        os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        import {first}, numpy as np, threadpoolctl, hetmm
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        print({{pool["num_threads"] for pool in pools}})
        np.ones((2, 2)) @ np.ones((2, 2))
        print(hetmm.default_scheduler().report.engines[0].launches)
    """
    write(tmp_path, main=main)
    flags = "--devices", device, "--no-cpu", "--memory-limit", "1GiB"
    assert python(tmp_path, "-m", "hetmm", "run", *flags, "main.py") == "{1}\n1\n"


@pytest.mark.parametrize("patch", ["patch_all()", "patch_all(thread=False)"])
@pytest.mark.parametrize("way", ["-m hetmm run main.py", "main.py"])
def test_products_run_on_devices_under_gevent(patch, way, tmp_path, pocl_pair):
    needed("gevent")
    main = f"""
        import sys
        if sys.orig_argv[1] != "-m":
            import hetmm.scheduler
        from gevent import monkey; monkey.{patch}
        import gevent, hetmm, numpy as np

        def launches(n):
            a = np.ones((n, n), "float32")
            assert (scheduler.matmul(a, 2 * a) == 2 * n).all()
            return sum(engine.launches for engine in scheduler.report.engines)

        with hetmm.Scheduler({pocl_pair}, k0=0, k1=0, recursion_point=128) as scheduler:
            jobs = [gevent.spawn(launches, n) for n in (300, 301, 302)]
            print(launches(303) > 0, all(job.get() for job in jobs))
        with hetmm.Scheduler({pocl_pair[:1]}) as scheduler:
            scheduler.warm()
    """
    write(tmp_path, main=main)
    assert python(tmp_path, *way.split()) == "True True\n"


def test_the_environment_stays_as_it_was(pocl_pair):
    Script(
        """
        import os, subprocess

        def environment():
            return dict(os.environ), set(subprocess.check_output("env").splitlines())

        before = environment()
        with hetmm.accelerate(), hetmm.Scheduler([pocl()], k0=0, k1=0) as scheduler:
            assert launches(scheduler)
        assert environment() == before, environment()[1] ^ before[1]
        """,
        PYOPENCL_HOME=None,
        KMP_DUPLICATE_LIB_OK=None,
    ).assert_succeeds()


def test_threads_and_locks_come_from_one_place():
    """gevent would replace any others. Dask's tasks and the measuring commands are not at risk."""
    others = re.compile(r"threading\.(Thread|R?Lock|get_ident)\b|time\.sleep|time import .*sleep")
    files = (x for x in (ROOT / "hetmm").rglob("*.py") if x.parent.name not in ("dask", "tuning"))
    assert [x.name for x in files if others.search(x.read_text("utf-8"))] == ["threads.py"]
