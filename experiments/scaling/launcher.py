"""Runs an MPI job on this machine alone, on loopback and under a time limit."""

from __future__ import annotations

import functools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 5

# As variables, each launcher ignores the other's: MPICH's first, then those of Open MPI 4 and 5.
_SETTINGS = {
    "HYDRA_IFACE": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid the others
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_prte_if_include": "lo",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

# Sets the flag IFF_UP on `lo` through SIOCSIFFLAGS, then becomes the command in its arguments.
_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def run_python(
    ranks: int, arguments: Sequence[object], limit_seconds: float, **environment: str
) -> subprocess.CompletedProcess[str]:
    """`mpiexec -n RANKS python ARGUMENTS`, with this checkout on the path."""
    # A launcher that loads CUDA's OpenCL loader passes on only the first of OCL_ICD_FILENAMES.
    drivers = [f"{name}={os.environ[name]}" for name in os.environ if name.startswith("OCL_ICD")]
    rank = ["env", *drivers, sys.executable, *map(str, arguments)]
    command = [*_own_network(), _mpiexec(), "-n", str(ranks), *rank]
    path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
    with subprocess.Popen(
        command,
        env=os.environ | _SETTINGS | {"PYTHONPATH": path} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            out, err = job.communicate(timeout=limit_seconds)
        except subprocess.TimeoutExpired:
            output = "".join(_stop(job))
            raise TimeoutError(f"the job ran past {limit_seconds} s:\n{output}") from None
        except BaseException:
            _stop(job)
            raise
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def _mpiexec() -> str:
    """The one beside this Python, where the `mpich` wheel puts it, or else the system's."""
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if found is None:
        raise FileNotFoundError("there is no mpiexec: pip install mpich")
    return found


@functools.cache
def _own_network() -> tuple[str, ...]:
    """A prefix that leaves a command only loopback, since launchers listen on every interface.

    It is empty where the system permits no network namespace.
    """
    user = () if os.geteuid() == 0 else ("--map-root-user",)
    prefix = ("unshare", *user, "--net", sys.executable, "-S", "-c", _RAISE_LOOPBACK)
    if shutil.which("unshare") is None:
        return ()
    return () if subprocess.run([*prefix, "true"], capture_output=True).returncode else prefix


def _stop(job: subprocess.Popen[str]) -> tuple[str, str]:
    """Ask first, so that the launcher ends its ranks."""
    job.terminate()
    try:
        return job.communicate(timeout=_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        return job.communicate(timeout=_GRACE_SECONDS)
