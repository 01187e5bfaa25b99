"""Running one of the speed benchmark's workloads in a new process, on this checkout or on the first release."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "94a387b"
RUN = """
import json, resource, sys
sys.path.insert(0, sys.argv[1])
from benchmarks.speed import ours
result = ours(*json.loads(sys.argv[2]))
print(json.dumps(result | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}))
"""


def python(code: str, *arguments: str, **variables: str) -> str:
    """Return what `code` prints on one thread. A run that does not compile stops the benchmark."""
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run([sys.executable, "-c", code, *arguments], env=variables, capture_output=True, text=True)
    if result.returncode or "compile=True is ignored" in result.stderr:
        sys.exit(result.stderr)
    return result.stdout


def run_own(settings: dict, compile: bool = True, package: Path = Path(), **variables: str) -> dict:
    """Return what `speed.ours` measures with the `lightning_rl` in the folder `package`, and the peak memory."""
    return json.loads(python(RUN, str(package), json.dumps([settings, compile]), **variables).splitlines()[-1])


def run_release(settings: dict, folder: Path) -> dict:
    """Run the release, compiled. It is taken from git into `folder` unless it is there."""
    if not folder.exists():
        archive = subprocess.Popen(["git", "archive", RELEASE, "lightning_rl"], stdout=subprocess.PIPE)
        with archive, tarfile.open(fileobj=archive.stdout, mode="r|") as files:
            files.extractall(folder, filter="data")
    return run_own(settings, package=folder)
