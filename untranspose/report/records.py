"""What a run found. `to_dict` is what `--json` writes. It lists its fields by name, since users rely on each."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from untranspose.choose.stored import as_entry

if TYPE_CHECKING:
    from untranspose.interface import EdgeChange
    from untranspose.layout.explain import KeptTranspose, LayoutExplanation, MixedConcat, RegionSummary
    from untranspose.passes import Step
    from untranspose.precision.record import Narrowing
    from untranspose.runtime.profile import Profile, Profiles
    from untranspose.runtime.qnn import Compilation
    from untranspose.runtime.timing import Timing
    from untranspose.shapes.assumptions import Assumption
    from untranspose.tune.record import Tuning
    from untranspose.verify import Fault, Verification
    from untranspose.verify.agreement import Agreement

FORMAT_VERSION = 1  # grows when a field goes or changes its meaning, not when one is added

_TIMING = "before after input_shapes threads provider noise speedup verdict nodes_on_provider nodes_on_cpu"
_REMEDY = "flags bytes_saved is_lower_bound transposes_left removes adds demand"
_SLOWEST_LISTED = 20
_FIGURES = "transposes bytes_moved unsized_moves nodes file_size nodes_without_constants operators"

Document = dict[str, Any]


@dataclass(frozen=True)
class Figures:
    """One model in numbers. Subgraphs count, and a file's size includes its external data."""

    transposes: int
    bytes_moved: int
    nodes: int
    file_size: int
    unsized_moves: int = 0  # moves of unknown size; with any, `bytes_moved` is a lower bound
    operators: Mapping[str, int] = field(default_factory=dict, hash=False)  # how many of the nodes each one has

    @property
    def nodes_without_constants(self) -> int:
        return self.nodes - self.operators.get("Constant", 0)


@dataclass(frozen=True)
class Gain:
    """What one rule saved, or what one pass saved without its rules."""

    name: str
    share: float  # of the original's estimated time; below 0 if it added time


@dataclass(frozen=True)
class Report:
    """What optimizing did to a model."""

    source: str | None  # the path as it was given; None for a ModelProto
    target: str
    sizes: Mapping[str, int]  # the value of each symbolic size at which bytes were counted
    before: Figures
    after: Figures
    verification: Verification | None
    edges: tuple[EdgeChange, ...]
    notes: tuple[str, ...]
    steps: tuple[Step, ...]
    assumptions: tuple[Assumption, ...] = ()  # of the inputs; the result may refuse an input that breaks one
    inference: Timing | None = None
    one_token: Timing | None = field(default=None, kw_only=True)  # of a decoder with a cache
    profile: Profiles | None = field(default=None, kw_only=True)
    gains: tuple[Gain, ...] = field(default=(), kw_only=True)  # the largest first
    shape_bytes: int = field(default=0, kw_only=True)  # what written shapes added to a file that grew
    tuning: Tuning | None = None
    compilation: Compilation | None = None
    left_out: tuple[Fault, ...] = ()  # the built-in rules and passes that went wrong on this model
    narrowing: Narrowing | None = None

    def to_dict(self) -> Document:
        return {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "target": self.target,
            "sizes": dict(self.sizes),
            "before": _pick(self.before, _FIGURES),
            "after": _pick(self.after, _FIGURES),
            "verification": self.verification and _verification(self.verification),
            "edges": _pick_each(self.edges, "name side shape dim_order strides numpy_line"),
            "notes": list(self.notes),
            "steps": _pick_each(
                self.steps, "index name seconds changed transposes bytes_moved unsized_moves nodes rules"
            ),
            "assumptions": _pick_each(self.assumptions, "kind name dims"),
            "inference": self.inference and _pick(self.inference, _TIMING),
            "one_token": self.one_token and _pick(self.one_token, _TIMING),
            "profile": self.profile and _profiles(self.profile),
            "gains": _pick_each(self.gains, "name share"),
            "shape_bytes": self.shape_bytes,
            "tuning": self.tuning and _tuning(self.tuning),
            "compilation": self.compilation and _compilation(self.compilation),
            "left_out": _pick_each(self.left_out, "pass_name rule problem folder command"),
            "precision": self.narrowing and _narrowing(self.narrowing),
        }


@dataclass(frozen=True)
class Remedy:
    """Flags that were tried on the model and lowered its bytes moved."""

    flags: str  # as a shell takes them
    bytes_saved: int  # in the whole model
    transposes_left: int
    removes: tuple[str, ...]  # the `output` of each Transpose that goes
    is_lower_bound: bool = False  # whether it also removes moves of unknown size, which `bytes_saved` leaves out
    adds: int = 0  # new Transposes, in the place of those that go
    demand: str = ""  # what callers must then do, as a sentence

    @property
    def words(self) -> list[str]:
        return shlex.split(self.flags)


@dataclass(frozen=True)
class OperatorTime:
    """The nodes of one operator, and their share of the time that `choose.cost` estimates for the model."""

    op: str
    nodes: int
    share: float
    multiply_adds: int
    bytes: int  # read and written


@dataclass(frozen=True)
class Explanation:
    """Why the Transposes of an optimized model stay, largest first, and which flags would remove them."""

    report: Report
    transposes: tuple[KeptTranspose, ...]
    concats: tuple[MixedConcat, ...]
    regions: tuple[RegionSummary, ...]
    remedies: tuple[Remedy, ...]
    operators: tuple[OperatorTime, ...] = ()  # where the time goes, the most first
    why_estimated: str = ""  # if the report has no profile

    @staticmethod
    def of(report: Report, reasons: LayoutExplanation) -> Explanation:
        return Explanation(report, tuple(reasons.transposes), tuple(reasons.concats), tuple(reasons.regions), ())

    def remedies_for(self, transpose: KeptTranspose) -> list[Remedy]:
        return [remedy for remedy in self.remedies if transpose.output in remedy.removes]

    def to_dict(self) -> Document:
        fields = "node output shape perm form normal_shape normal_perm bytes size_known reason anchors region"
        return self.report.to_dict() | {
            "transposes": _pick_each(self.transposes, fields),
            "concats": [
                {"node": concat.node, "inputs": [{"name": name, "bytes": size} for name, size in concat.inputs]}
                for concat in self.concats
            ],
            "regions": _pick_each(self.regions, "index operators exact"),
            "remedies": _pick_each(self.remedies, _REMEDY),
            "estimated_time": _pick_each(self.operators, "op nodes share multiply_adds bytes"),
        }


def verification_document(verification: Verification) -> Document:
    """What `verify --json` writes."""
    return {"format_version": FORMAT_VERSION, "verification": _verification(verification)}


def _verification(verification: Verification) -> Document:
    return _pick(verification, "max_error relative_error") | {
        "outputs": _pick_each(verification.outputs, "name max_error relative_error"),
        "input_shapes": [{name: list(shape) for name, shape in run.items()} for run in verification.input_shapes],
        "warnings": list(verification.warnings),
        "untried": list(verification.untried),
        "edge_case": verification.edge_case,
        "agreement": verification.agreement and _agreement(verification.agreement),
    }


def _agreement(agreement: Agreement) -> Document:
    outputs = _pick_each(agreement.outputs, "name error cosine top_class")
    return _pick(agreement, "error budget samples is_made_up") | {"outputs": outputs}


def _narrowing(narrowing: Narrowing) -> Document:
    return _pick(narrowing, "precision choosing is_held_back layers chosen opset") | {
        "agreement": _agreement(narrowing.agreement),
        "stayed": _pick_each(narrowing.stayed, "name share reason error"),
        "tradeoffs": _pick_each(narrowing.tradeoffs, "speedup error size"),
    }


def _profiles(profiles: Profiles) -> Document:
    def side(profile: Profile) -> Document:
        return _pick(profile, "seconds") | {
            "operators": _pick_each(profile.operators, "op nodes seconds"),
            "slowest_nodes": _pick_each(profile.nodes[:_SLOWEST_LISTED], "name op provider seconds"),
        }

    sides = {"before": profiles.before and side(profiles.before), "after": side(profiles.after)}
    return sides | _pick(profiles, "input_shapes threads provider")


def _compilation(compilation: Compilation) -> Document:
    sides = {"before": compilation.before, "after": compilation.after}
    fields = "nodes_on_cpu cpu_operators cycles is_complete"
    return _pick(compilation, "compiler") | {name: side and _pick(side, fields) for name, side in sides.items()}


def _tuning(tuning: Tuning) -> Document:
    return _pick(tuning, "kept speedups untried seconds") | {
        "choices": list(map(as_entry, tuning.choices.items)),
        "trials": [
            {"choices": list(map(as_entry, each.choices))} | _pick(each, "is_whole speedup") for each in tuning.trials
        ],
    }


def _pick(record: object, fields: str) -> Document:
    return {name: _plain(getattr(record, name)) for name in fields.split()}


def _pick_each(records: Iterable[object], fields: str) -> list[Document]:
    return [_pick(record, fields) for record in records]


def _plain(content: object) -> object:
    """As JSON holds it: tuples are lists, and a symbolic size is its text."""
    if isinstance(content, dict):
        return dict(content)
    if isinstance(content, tuple | list):
        return [_plain(item) for item in content]
    return content if isinstance(content, int | float | str | None) else str(content)
