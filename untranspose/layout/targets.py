"""What each `--target` allows and what it charges. A target is data for the one solver."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """Times, in units of what a Transpose that moves one axis takes for one float32 element.

    The defaults are, rounded, what `benchmarks/calibrate.py` measures for onnxruntime on one CPU thread.
    """

    broadcast_run: float = 20  # starting one inner loop of a broadcast
    copy_run: float = 4  # starting one copy in Concat, Slice, Pad or Tile
    gather_run: float = 11  # looking up one index in Gather, or taking one step of a CumSum
    reduce_run: float = 4  # starting one inner loop of a reduction
    strided_reduce: float = 3  # for each element of a reduction over an axis that is not innermost
    unfused: float = 1  # for each element of a Conv whose bias and activation run by themselves
    general_run: float = 5  # starting one copy in a Transpose that moves several axes
    general_limit: float = 6  # the most that this adds for each element
    overlooked: float = 0  # how much of an inner loop's extra time, for each element, is not counted
    weight: float = 1  # how much all that is not a move counts


@dataclass(frozen=True)
class Target:
    name: str
    costs: Costs = Costs()
    forms: tuple[str, ...] = ()  # those of `faster_forms` that it allows
    max_rank: int | None = None  # of a Transpose
    may_add_bytes: bool = False  # move more data where that saves time
    keeps_fusions: bool = True  # leave normalizations and attention in the form that runtimes recognize


# Portable minds only inner loops that are slow on any runtime, and lets no reduction hold a Transpose by itself. It
# charges the slowest move just over two simple ones: enough never to merge those into it, too little to pay for more.
PORTABLE = Target("portable", Costs(strided_reduce=2, general_limit=1.25, overlooked=1.25), forms=("sum-as-matmul",))
ORT_CPU = Target("ort-cpu", forms=("einsum-as-matmul", "planar-conv", "sum-as-matmul"), may_add_bytes=True)
NPU = Target("npu", Costs(general_limit=0, weight=0.01), max_rank=4, keeps_fusions=False)
TARGETS = {target.name: target for target in (PORTABLE, ORT_CPU, NPU)}
