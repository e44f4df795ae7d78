"""A process that multiplies starts lightly, forks safely and ends with its usual status."""

from processes import Script


def test_a_small_product_starts_nothing():
    Script("""
        import threading
        assert (hetmm.matmul(np.ones((8, 8)), np.ones((8, 8))) == 8).all()
        assert not {"pyopencl", "numba"} & set(sys.modules)
        assert threading.active_count() == 1
    """).assert_succeeds()


def test_forked_children_use_blas_and_exit(device, tmp_path):
    Script(f"""
        import json, multiprocessing, os, pathlib, threading

        def in_child(_):
            fresh = hetmm.Scheduler([{device}], k0=0)
            return launches(scheduler), launches(fresh), hetmm.devices()

        def progress(done, total):
            if os.getpid() == parent and not forked.is_set():
                running.set()
                forked.wait()

        running, forked, parent = threading.Event(), threading.Event(), os.getpid()
        trace = pathlib.Path({str(tmp_path / "trace.json")!r})
        scheduler = hetmm.Scheduler(
            [{device}], use_cpu=False, recursion_point=128, progress=progress, trace=trace
        )
        caller = threading.Thread(target=launches, args=(scheduler,))
        caller.start()
        running.wait()  # the children inherit a job in full flight, and its locks

        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(in_child, range(4)) == [(0, 0, [])] * 4
        if not (child := os.fork()):
            in_child(None)
            sys.exit(7)  # a pool's workers skip the interpreter's clean-up, but this one does not
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

        forked.set()
        caller.join()
        assert launches(scheduler)
        events = json.loads(trace.read_text())["traceEvents"]
        assert sum(event["ph"] == "X" and event["pid"] == 0 for event in events) == 2
    """).assert_succeeds()


def test_exit_by_exception_without_closing(device):
    status, errors = Script(f"""
        scheduler = hetmm.Scheduler([{device}], use_cpu=False)
        pinned, kept = hetmm.empty(1000, scheduler=scheduler), scheduler.keep(ONES)
        scheduler.matmul(kept, ONES)
        assert launches(scheduler)
        raise LookupError("the end")
    """).ending()
    assert status == 1
    assert errors.endswith("LookupError: the end\n")


def test_exit_while_daemon_threads_multiply(device):
    status, errors = Script(f"""
        import itertools, threading

        def forever():
            while True:
                launches(scheduler)

        def progress(done, total):
            if next(steps) == 100:
                running.set()

        running, steps = threading.Event(), itertools.count()
        scheduler = hetmm.Scheduler(
            [{device}], use_cpu=False, recursion_point=128, progress=progress
        )
        for _ in range(3):
            threading.Thread(target=forever, daemon=True).start()
        running.wait()
        sys.exit(3)
    """).ending()
    assert status == 3
    assert "Traceback" not in errors
