"""Applies a rule to its examples, and compares the results in onnxruntime."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto

from untranspose.errors import UntransposeError
from untranspose.ir import check, load, to_proto
from untranspose.ir.tensor import Array
from untranspose.rewrite.driver import apply_rules
from untranspose.rewrite.examples import example_model
from untranspose.rewrite.rule import Rule
from untranspose.runtime import Feed, RunError, Session, Settings
from untranspose.shapes import prove_sizes
from untranspose.targets import TARGETS, Target
from untranspose.testing.variants import in_float16, random_feed, special_feeds, variants_of


class ExampleError(UntransposeError):
    """A rule does not fire on its own example, or changes a result."""

    exit_code = 1


def check_examples(*rules: Rule, targets: Sequence[Target] = ()) -> None:
    """Raise `ExampleError` unless each rule fires on all its examples, and is right there and on their variants.

    A rule is applied for the first of `targets` on which it fires. By default those are the built-in ones.
    """
    for rule in rules:
        if not rule.examples:
            raise ExampleError(f"{rule.name} has no example; give one after its pattern")
        for text in rule.examples:
            check_example(rule, text, targets)


def check_example(rule: Rule, text: str, targets: Sequence[Target] = ()) -> None:
    def tried(setting: str, before: ModelProto, feeds: Mapping[str, Feed]) -> bool:
        after = _rewritten(rule, before, targets or list(TARGETS.values()))
        if after is None:
            return False
        expected = {name: old for name, old in _results(before, feeds).items() if not isinstance(old, RunError)}
        for name, new in _results(after, {name: feeds[name] for name in expected}).items():
            if fault := _fault(expected[name], new, rule.exact):
                raise ExampleError(f"{rule.name} {fault} on {name}, in this example {setting}: {text}")
        return bool(expected)

    def plain(model: ModelProto) -> dict[str, Feed]:
        return {f"random inputs of seed {seed}": random_feed(model, seed) for seed in (0, 1)}

    def special(model: ModelProto) -> dict[str, Feed]:
        return plain(model) | dict(special_feeds(model, is_finite=bool(rule.finite)))

    example = example_model(text)
    if not tried("as it is written", example, special(example)):
        raise ExampleError(f"{rule.name} does not fire on this example, or the example does not run: {text}")
    half = in_float16(example)
    tried("in float16", half, special(half))
    for setting, variant in variants_of(example):
        tried(setting, variant, plain(variant))


def _rewritten(rule: Rule, before: ModelProto, targets: Sequence[Target]) -> ModelProto | None:
    for target in targets:
        model = load(before)
        prove_sizes(model)
        if apply_rules(model, [rule], target):
            check(model)
            return to_proto(model)
    return None


def _results(model: ModelProto, feeds: Mapping[str, Feed]) -> dict[str, dict[str, Array] | RunError]:
    """For each feed the outputs by name, or why there are none."""
    names, results = [value.name for value in model.graph.output], dict[str, dict[str, Array] | RunError]()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "example.onnx")).write_bytes(model.SerializeToString())
        try:
            session = Session(path, Settings(optimized=False, threads=1))
        except RunError as error:
            return dict.fromkeys(feeds, error)
        with session:
            for name, feed in feeds.items():
                try:
                    results[name] = dict(zip(names, session.run(feed), strict=True))
                except RunError as error:
                    results[name] = error
    return results


def _fault(expected: dict[str, Array], actual: dict[str, Array] | RunError, is_exact: bool) -> str:
    if isinstance(actual, RunError):
        return f"leaves a model that fails with {str(actual)!r}"
    if list(actual) != list(expected):
        return "renames an output"
    for name, old in expected.items():
        new = actual[name]
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            return f"makes {name} {new.dtype}{list(new.shape)} instead of {old.dtype}{list(old.shape)}"
        if (wrong := ~_agrees(old, new, is_exact)).any():
            return f"{'is declared exact, but ' * is_exact}gives {new[wrong][0]} for {old[wrong][0]} in {name}"
    return ""


def _agrees(old: Array, new: Array, is_exact: bool) -> Array:
    """Element by element. Where a rule rounds, a sum of infinities may be NaN in one order and not in another."""
    if old.dtype.kind != "f":
        return np.asarray(old == new)
    if is_exact:
        return np.asarray(((old == new) & (np.signbit(old) == np.signbit(new))) | (np.isnan(old) & np.isnan(new)))
    is_finite, share = np.isfinite(old), 4e-3 if old.dtype == np.float16 else 1e-5
    peak = float(np.abs(old[is_finite]).max(initial=0.1))
    is_close = np.isclose(new.astype(float), old.astype(float), rtol=min(10 * share, 1e-2), atol=share * peak)
    return np.where(is_finite, is_close, ~np.isfinite(new))
