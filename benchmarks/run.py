"""Install untranspose and its peers into benchmarks/.venv, then run compare.py there with the same arguments."""

import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> int:
    environment = HERE / ".venv"
    python = environment / "bin" / "python"
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=True)
    install: list[str | Path] = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "-e",
        HERE.parent,
        "-r",
        HERE / "requirements.txt",
    ]
    if failure := subprocess.call(install, env={**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}):
        return failure
    return subprocess.call([python, HERE / "compare.py", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
