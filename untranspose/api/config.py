"""The configuration of a run: the options, read and checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from untranspose import passes
from untranspose.api.arguments import (
    read_constants,
    read_dims,
    read_max_error,
    read_pairs,
    read_samples,
    read_settings,
    read_shapes,
    read_target,
    read_verify_options,
    several,
)
from untranspose.choose.plan import Plan
from untranspose.choose.stored import Stored, read_choices
from untranspose.errors import BadInputError
from untranspose.names import choose
from untranspose.options import OptimizeOptions, PageOptions, RewriteOptions, TimeOptions
from untranspose.passes.lower.opsets import require_opset
from untranspose.precision.forms import STORED_NAMES
from untranspose.rewrite import Rule
from untranspose.targets import Target

if TYPE_CHECKING:
    from untranspose.runtime import Settings
    from untranspose.verify import VerifyOptions
    from untranspose.verify.samples import Sample

STRICT_VARIABLE = "UNTRANSPOSE_STRICT"  # if set in the environment, a faulty pass fails the run and is not skipped
DEFAULT_MAX_ERRORS = {"float16": 0.005, "int8": 0.05, "int4": 0.05}
DEFAULT_TUNE_BUDGET = 60.0  # seconds

ShapeMap = Mapping[str, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class Options(PageOptions, TimeOptions, OptimizeOptions):
    """Every keyword of `optimize`."""

    @property
    def is_timed(self) -> bool:
        return self.verify if self.time is None else self.time

    @property
    def runs_models(self) -> bool:
        return self.verify or self.is_timed or self.tune or self.precision is not None


@dataclass(frozen=True)
class Config:
    """Everything that decides the result and its verification. Options that need no parsing are in `given`."""

    given: Options
    plugins: Sequence[passes.Plugin]
    pipeline: passes.Pipeline
    target: Target
    input_layouts: Sequence[str]
    output_layouts: Sequence[str]
    input_shapes: Mapping[
        str, Sequence[Any]
    ]  # a string stands for a free size; `resized_run` applies and removes those
    dims: Mapping[str, int]
    constants: Mapping[str, Any]
    new_names: Mapping[str, str]
    questioned_rules: Sequence[Rule]
    stored: Sequence[Stored]
    choices: Plan
    samples: Sequence[Sample]
    testing: VerifyOptions | None  # None if no model is run, so that the verifier need not be imported
    timing: Settings | None
    tune_budget: float
    is_strict: bool
    declares_values: bool = True

    @classmethod
    def of(cls, given: Options) -> Config:
        plugins = several(given.plugin)
        samples = read_samples(given)
        given = _with_precision(given, samples)
        is_tested = given.runs_models or samples or given.test_input_shape or given.custom_ops
        testing = read_verify_options(given, samples) if is_tested else None
        require_opset(given.opset)
        known = passes.available_passes(plugins)
        rules = {rule.name: rule for each in known.values() for rule in each.rules}
        local = [*rules, *(name for each in known.values() for name in each.alternatives), *STORED_NAMES]
        # A rule with a caveat only helps in float32, and would cost accuracy or speed in integers.
        skipped = [name for name, rule in rules.items() if rule.caveat and given.precision in ("int8", "int4")]
        stored = [read_choices(file, known, local) for file in several(given.choices)]
        return cls(
            given=given,
            plugins=plugins,
            pipeline=passes.build_pipeline(
                None if given.passes is None else several(given.passes), [*several(given.skip), *skipped], plugins
            ),
            target=read_target(given.target, given.max_rank, known.values()),
            input_layouts=several(given.input_layout),
            output_layouts=several(given.output_layout),
            input_shapes=read_shapes(given.input_shape, "--input-shape", allows_names=True),
            dims=read_dims(given.dim),
            constants=read_constants(given.constant),
            new_names=read_pairs(given.rename, "--rename", "input.1=image"),
            questioned_rules=[rules[choose(name, rules, "rule")] for name in several(given.why_not)],
            stored=stored,
            choices=_merged(stored),
            samples=samples,
            testing=testing,
            timing=read_settings(given) if given.is_timed or given.tune else None,
            tune_budget=_read_budget(given),
            is_strict=given.verify_each or os.environ.get(STRICT_VARIABLE, "") not in ("", "0"),
        )

    @classmethod
    def without_runs(cls, given: RewriteOptions, **others: Any) -> Config:
        """A configuration that only rewrites, and runs no model."""
        shaping = {each.name: getattr(given, each.name) for each in fields(RewriteOptions)}
        return cls.of(Options(**shaping, **others, verify=False))

    @property
    def test_shapes(self) -> ShapeMap:
        return self.testing.test_input_shapes if self.testing else {}

    @property
    def test_data_shapes(self) -> ShapeMap:
        data = self.testing.test_data if self.testing else {}
        return {name: np.shape(each) if isinstance(each, np.ndarray) else () for name, each in data.items()}

    @property
    def max_error(self) -> float | None:
        return self.given.max_error or DEFAULT_MAX_ERRORS.get(self.given.precision or "")

    def tell(self, stage: str) -> None:
        self.given.progress(stage)


def _with_precision(given: Options, samples: Sequence[Sample]) -> Options:
    """`given`, with `--precision` checked and in its standard spelling."""
    if read_max_error(given.max_error) and given.precision is None:
        raise BadInputError("--max-error needs --precision; without that the result is exact")
    if given.precision is None:
        return given
    precision = choose(given.precision, DEFAULT_MAX_ERRORS, "precision")
    if precision != "float16" and not samples:
        raise BadInputError(
            f"--precision {precision} needs real inputs: give --test-data samples/, with a few dozen saved like this\n"
            "for number, feed in enumerate(feeds):  # each as you would pass it to session.run\n"
            '    numpy.savez(f"samples/{number}.npz", **feed)'
        )
    return replace(given, precision=precision)


def _read_budget(given: OptimizeOptions) -> float:
    if given.tune_budget is None:
        return DEFAULT_TUNE_BUDGET
    if not given.tune:
        raise BadInputError("--tune-budget needs --tune; add that")
    if not 0 <= given.tune_budget < math.inf:
        raise BadInputError(f"--tune-budget must be a finite number of 0 or more, not {given.tune_budget}")
    return given.tune_budget


def _merged(stored: Sequence[Stored]) -> Plan:
    """Later files override earlier ones."""
    sizes = {name: size for each in stored for name, size in each.choices.sizes.items()}
    return Plan(sizes=sizes).plus(*(choice for each in stored for choice in each.choices.items))
