"""Install untranspose, its peers and the runtimes into benchmarks/.venv, and run compare.py there."""

import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
WEB = "onnxruntime-web@1.31.1"


def main() -> int:
    environment = HERE / ".venv"
    python = environment / "bin" / "python"
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=True)
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    installs = [[*pip, "-e", HERE.parent, "-r", HERE / "requirements.txt"]]
    if {"web", "--runtime=web"} & set(sys.argv):
        installs.append(["npm", "install", "--silent", "--prefix", environment, WEB])
    for command in installs:
        if failure := subprocess.call(command):
            return failure
    modules = {"NODE_PATH": str(environment / "node_modules")}
    return subprocess.call([python, HERE / "compare.py", *sys.argv[1:]], env=os.environ | modules)


if __name__ == "__main__":
    sys.exit(main())
