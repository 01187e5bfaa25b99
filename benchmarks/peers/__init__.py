"""Other libraries on the same tasks. Each `run_*.py` runs in an environment of its own, which its `.txt` lists."""

import json
import subprocess
import venv
from pathlib import Path

SCRIPTS = Path(__file__).parent


def run_peer(peer: str, settings: dict, folder: Path) -> dict:
    """Return what `peers/<peer>.py` measures. Its requirements go from PyPI into `folder` unless they are there."""
    python = folder / peer / "bin" / "python"
    if not python.exists():
        venv.create(folder / peer, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", SCRIPTS / f"{peer}.txt"], check=True)
    output = subprocess.check_output([python, SCRIPTS / f"{peer}.py", json.dumps(settings)], text=True)
    return json.loads(output.splitlines()[-1])
