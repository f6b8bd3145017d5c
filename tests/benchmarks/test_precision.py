"""The precision benchmark's own arithmetic, on stand-in tools and models whose results are known."""

import importlib
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import parse
from versions import needs_newest


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("precision")


def subject_with(script, folder, text, **feed):
    onnx.save(parse(text), folder / "model.onnx")
    (folder / "model" / "score").mkdir(parents=True)
    np.savez(folder / "model" / "score" / "00.npz", **feed)
    return script.Subject(folder / "model.onnx")


def test_each_tool_is_scored_once_and_a_failure_is_told(benchmark_script, tmp_path, monkeypatch):
    graph = "g (float[2] x) => (float[2] y) {{ y = {}(x) }}"
    subject = subject_with(benchmark_script, tmp_path, graph.format("Identity"), x=np.float32([-3, 3]))
    runs = []

    def clip(subject, out):
        runs.append(out)
        onnx.save(parse(graph.format("Relu")), out)

    monkeypatch.setattr(benchmark_script, "TOOLS", {"clip": clip, "idle": lambda subject, out: None})
    for _ in range(2):
        scores = benchmark_script.compare_model(subject, Namespace(tool=None, seconds=0))
        assert scores["clip"].error == pytest.approx(0.5**0.5) and scores["idle"].fault
    assert len(runs) == 1


@needs_newest
def test_perplexity_is_of_the_next_token_given_the_models_own_cache(benchmark_script, tmp_path):
    # The cache sums the tokens so far, and the odds of token 1 are that sum.
    decoder = """
        g (int64[1,1] input_ids, int64[1,1] position_ids, int64[1,T] attention_mask, float[1,1,1] "past.0")
            => (float[1,1,2] logits, float[1,1,1] "present.0") <float[2] powers = {0, 1}> {
            token = Cast <to = 1> (input_ids)
            "present.0" = Add("past.0", token)
            odds = Pow("present.0", powers)
            logits = Log(odds)
        }"""
    ids = np.int64([[1, 1, 1, 0]])
    feed = {"input_ids": ids, "position_ids": ids, "attention_mask": ids, "past.0": np.float32([[[0]]])}
    subject = subject_with(benchmark_script, tmp_path, decoder, **feed)
    assert benchmark_script.perplexity(subject, subject.path) == pytest.approx((1 / 2 * 2 / 3 * 1 / 4) ** (-1 / 3))
