"""Other libraries on the same tasks. Each `run_*.py` runs in an environment of its own, which its `.txt` lists."""

import json
import subprocess
import venv
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def peer_arguments(peer: str, settings: dict, folder: Path) -> list[str]:
    """Return the command of `peers/<peer>.py`. Its requirements go from PyPI into `folder` unless they are there."""
    python = folder.resolve() / peer / "bin" / "python"
    if not python.exists():
        venv.create(folder / peer, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", SCRIPTS / f"{peer}.txt"], check=True)
    return [str(python), str(SCRIPTS / f"{peer}.py"), json.dumps(settings)]


def run_peer(peer: str, settings: dict, folder: Path) -> dict:
    """Return what `peers/<peer>.py` measures."""
    output = subprocess.check_output(peer_arguments(peer, settings, folder), text=True)
    return json.loads(output.splitlines()[-1])
