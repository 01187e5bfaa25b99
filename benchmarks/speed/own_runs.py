"""Running a workload in a new process, on this checkout or on the last release."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
RELEASE = "a147960"
RUN = """
import json, resource, sys
from benchmarks.speed.training import ours
result = ours(*json.loads(sys.argv[1]))
print(json.dumps(result | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}))
"""


def python(code: str, *arguments: str, package: Path = CHECKOUT, **variables: str) -> str:
    """Return what `code` prints on one thread, with the `lightning_rl` that lies in the folder `package`."""
    path = os.pathsep.join([str(package), str(CHECKOUT)])
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables
    command = [sys.executable, "-P", "-c", code, *arguments]  # Without -P, the working folder's package would win.
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def release_in(folder: Path) -> Path:
    """Return a folder with the release's package. It is taken from git into `folder` unless it is there."""
    release = folder.resolve() / RELEASE
    if not release.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "lightning_rl"], cwd=CHECKOUT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
    return release


def run_own(settings: dict, compile: bool, package: Path = CHECKOUT, **variables: str) -> dict:
    """Return what `training.ours` measures, and the peak memory."""
    output = python(RUN, json.dumps([settings, compile]), package=package, **variables)
    return json.loads(output.splitlines()[-1])


def run_release(settings: dict, compile: bool, folder: Path) -> dict:
    return run_own(settings, compile, release_in(folder))
