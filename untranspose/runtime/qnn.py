"""Qualcomm's compiler for the Hexagon NPU as a runtime. It needs no device: it runs nothing, and estimates cycles."""

from __future__ import annotations

import csv
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import onnx

from untranspose.runtime.errors import RunError
from untranspose.runtime.process import Process

# A Hexagon NPU of version 73, which computes float32 graphs in float16.
_SETTINGS = {"soc_model": "52", "htp_arch": "73", "enable_htp_fp16_precision": "1", "profiling_level": "detailed"}
_CYCLES, _UNCOSTED = "Simulated (Accelerator exec cycles)", "Missing Ops"


@dataclass(frozen=True)
class Estimate:
    """What the compiler makes of one model."""

    cycles: int  # of the parts that the accelerator runs
    has_all_costs: bool  # if not, the compiler has left some of its operators out of `cycles`
    cpu_operators: Mapping[str, int] = field(default_factory=dict, hash=False)  # the nodes that it does not take

    @property
    def nodes_on_cpu(self) -> int:
        return sum(self.cpu_operators.values())

    @property
    def is_complete(self) -> bool:
        """Whether `cycles` stand for the whole model."""
        return self.has_all_costs and not self.cpu_operators


@dataclass(frozen=True)
class Compilation:
    """Of the original and of the result. None stands for a model that did not compile."""

    before: Estimate | None
    after: Estimate | None
    compiler: str = "qnn"


def is_installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


def estimate(path: Path, limit: float | None = None) -> Estimate:
    """Compile a model of fixed shapes in a child process, for up to `limit` seconds. Raises RunError."""
    process = Process()  # never shared: the compiler's library cannot be unloaded, and keeps its memory
    with tempfile.TemporaryDirectory(prefix="untranspose-") as scratch:
        compiled, profile = Path(scratch, "compiled.onnx"), Path(scratch, "profile.csv")
        try:
            process.call(
                "compile", path.absolute(), compiled, _SETTINGS | {"profiling_file_path": str(profile)}, limit=limit
            )
        finally:
            process.kill()
        if not compiled.exists():
            raise RunError("the compiler wrote nothing, as when it takes none of the nodes")
        ops = Counter(node.op_type for node in onnx.load(compiled, load_external_data=False).graph.node)
        events = list(csv.reader(profile.read_text(errors="replace").splitlines())) if profile.exists() else []
    cycles, uncosted = (
        sum(int(row[2]) for row in events if row and row[-1].startswith(name)) for name in (_CYCLES, _UNCOSTED)
    )
    on_cpu = {op: count for op, count in sorted(ops.items()) if op not in ("Constant", "EPContext")}
    return Estimate(cycles, cycles > 0 and not uncosted, on_cpu)
