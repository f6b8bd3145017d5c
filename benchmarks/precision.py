"""Compare --precision with other quantizers on error, inference speed and size. precision.md gives the method."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import judges
import measure
import numpy as np
import onnx
import peers
from measure import Feed
from onnxruntime import quantization
from tables import print_header, print_line

from untranspose.verify.agreement import agreement, worst_error

OURS = "untranspose"
TIMEOUT = 3600
PER_CHANNEL_OPSET, INT4_OPSET = 13, 21


class Subject(NamedTuple):
    """A model, with its samples in the folder of the same name."""

    path: Path

    @property
    def folder(self) -> Path:
        return self.path.with_suffix("")

    def feeds(self, part: str) -> Iterator[Feed]:
        return (dict(np.load(path)) for path in sorted((self.folder / part).glob("*.npz")))

    @property
    def is_decoder(self) -> bool:
        return any(name.startswith("past.") for name in next(self.feeds("score")))


Tool = Callable[[Subject, Path], None]


def ours(precision: str, budget: float, subject: Subject, out: Path) -> None:
    flags = ["--target", "ort-cpu", "--precision", precision, "--max-error", str(budget), "--no-verify"]
    files = [subject.path, out, "--test-data", subject.folder / "choose", "--json", out.with_suffix(".report.json")]
    measure.process_cost([sys.executable, "-m", OURS, "optimize", *files, *flags], TIMEOUT)


def is_transformer(model: onnx.ModelProto) -> bool:
    return sum(node.op_type == "Softmax" for node in model.graph.node) > 1


def raised_to(least: int, path: Path) -> onnx.ModelProto:
    """The peers write operators of a newer opset, and leave it to their user to convert the rest."""
    model = onnx.load(path)
    opset = next(each.version for each in model.opset_import if not each.domain)
    return onnx.version_converter.convert_version(model, least) if opset < least else model


def preprocess(subject: Subject, out: Path) -> None:
    """The first step of onnxruntime's guide."""
    model = raised_to(PER_CHANNEL_OPSET, subject.path)
    try:
        quantization.quant_pre_process(model, out, auto_merge=True)
    except Exception:  # its symbolic shape inference gives up on some models, with any kind of error
        quantization.quant_pre_process(model, out, skip_symbolic_shape=True)


def ort_dynamic(subject: Subject, out: Path) -> None:
    preprocess(subject, out)
    # Convs stay, since ConvInteger is slower than a float32 Conv.
    quantization.quantize_dynamic(out, out, ["MatMul", "Gather"], per_channel=True)


def ort_fused_dynamic(subject: Subject, out: Path) -> None:
    peers.optimize("ort-transformers", str(subject.path), str(out))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # onnx cannot infer types behind the fused operators
    operators = ["MatMul", "Gather", "Attention", "EmbedLayerNormalization"]
    quantization.quantize_dynamic(out, out, operators, per_channel=True, extra_options=options)


def ort_static(subject: Subject, out: Path) -> None:
    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = subject.feeds("choose")

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    preprocess(subject, out)
    # The guide's first choice is signed activations, which are slower on x86.
    quantize = partial(quantization.quantize_static, out, out, activation_type=quantization.QuantType.QUInt8)
    try:
        quantize(Reader(), per_channel=True)
    except ValueError:  # with a scale for each channel, it trips over one of Magika's biases
        quantize(Reader())


def ort_nbits(bits: int, block: int, subject: Subject, out: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    operators = ("MatMul", "Gather") if bits == 4 else ("MatMul",)  # it has tables only in 4 bits
    config = DefaultWeightOnlyQuantConfig(block, accuracy_level=4, op_types_to_quantize=operators, bits=bits)
    quantizer = MatMulNBitsQuantizer(raised_to(INT4_OPSET, subject.path), bits=bits, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(out))


def nncf(subject: Subject, out: Path) -> None:
    import nncf

    model, feeds = raised_to(PER_CHANNEL_OPSET, subject.path), list(subject.feeds("choose"))
    kind = nncf.ModelType.TRANSFORMER if is_transformer(model) else None
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), out)


TOOLS: dict[str, Tool] = {
    f"{OURS}-int8-0.1": partial(ours, "int8", 0.1),
    "ort-dynamic": ort_dynamic,
    "ort-fused-dynamic": ort_fused_dynamic,
    "ort-static": ort_static,
    "nncf": nncf,
}
DECODER_TOOLS: dict[str, Tool] = {
    f"{OURS}-int8-0.1": partial(ours, "int8", 0.1),
    f"{OURS}-int4-0.1": partial(ours, "int4", 0.1),
    f"{OURS}-int4-0.3": partial(ours, "int4", 0.3),
    "ort-nbits-8": partial(ort_nbits, 8, 128),
    "ort-nbits-4": partial(ort_nbits, 4, 128),
    "ort-nbits-4-block-32": partial(ort_nbits, 4, 32),
}


def error(subject: Subject, path: Path) -> float:
    """What --max-error bounds, on the samples that no tool has seen."""
    old, new = (measure.session(each, optimized=True) for each in (subject.path, path))
    names = [output.name for output in old.get_outputs()]
    runs = ((old.run(names, feed), new.run(names, feed)) for feed in subject.feeds("score"))
    return worst_error(agreement(names, runs))


def perplexity(subject: Subject, path: Path) -> float:
    """Over the unseen prompts, a token at a time as in generation, so that errors build up in the model's own cache."""
    session, losses = measure.session(path, optimized=True), []
    for prompt in subject.feeds("score"):
        cache = {name: data for name, data in prompt.items() if name.startswith("past.")}
        names = ["logits", *(name.replace("past.", "present.") for name in cache)]
        for at, following in enumerate(prompt["input_ids"][0, 1:]):
            step = {name: prompt[name][:, at : at + 1] for name in ("input_ids", "position_ids")}
            logits, *grown = session.run(
                names, {**step, "attention_mask": prompt["attention_mask"][:, : at + 1], **cache}
            )
            cache, scores = dict(zip(cache, grown, strict=True)), logits[0, 0].astype(np.float64)
            losses.append(np.logaddexp.reduce(scores) - scores[following])
    return math.exp(np.mean(losses))


@dataclass
class Score:
    """All that does not depend on the clock. It is stored beside the tool's result."""

    error: float = 0
    perplexity: float | None = None
    fault: str = ""


def stored(path: Path, make: Callable[[], Score]) -> Score:
    if not path.exists():
        path.write_text(json.dumps(asdict(make())) + "\n")
    return Score(**json.loads(path.read_text()))


def run_tool(tool: Tool, subject: Subject, out: Path) -> Score:
    try:
        tool(subject, out)
        return Score(error(subject, out), perplexity(subject, out) if subject.is_decoder else None)
    except ImportError:
        raise  # a tool that is not installed has not failed
    except Exception as failure:  # the tools' errors have no base class in common
        return Score(fault=f"{type(failure).__name__}: {failure}")


def compare_model(subject: Subject, options: argparse.Namespace) -> dict[str, Score]:
    results = subject.folder / "results"
    results.mkdir(exist_ok=True)
    paths, scores = {"original": subject.path}, {"original": Score()}
    if subject.is_decoder:
        scores["original"] = stored(results / "original.json", lambda: Score(0, perplexity(subject, subject.path)))
    for name, tool in (DECODER_TOOLS if subject.is_decoder else TOOLS).items():
        if name.startswith(tuple(options.tool or [""])):
            paths[name] = results / f"{name}.onnx"
            scores[name] = stored(results / f"{name}.json", partial(run_tool, tool, subject, paths[name]))
    working, seconds = {name: path for name, path in paths.items() if not scores[name].fault}, {}
    if options.seconds:
        feed = next(subject.feeds("score"))
        loaded = {name: judges.onnxruntime(path, feed, 1) for name, path in working.items()}
        seconds = judges.inference_seconds(loaded, options.seconds)

    print_header(subject.path.stem, "error", "ms to infer (speed)", "MB (size)", *["perplexity"] * subject.is_decoder)
    for name, path in working.items():
        score, size = scores[name], path.stat().st_size
        speed = f"{seconds[name] * 1e3:.3g} ({seconds['original'] / seconds[name]:.2f}×)" if seconds else ""
        cells = [f"{score.error:.3f}", speed, f"{size / 1e6:.3g} ({size / subject.path.stat().st_size:.2f}×)"]
        print_line(name, *cells, *[f"{score.perplexity:.1f}"] if score.perplexity else [])
    for name, score in scores.items():
        if score.fault:
            print(f"\n{name} failed: {score.fault[:300]!r}")
    return scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="files and folders; models without samples are left out")
    add("--tool", action="append", metavar="PREFIX", help=f"only some of {', '.join(TOOLS | DECODER_TOOLS)}")
    add("--seconds", type=float, default=1.0, help="time spent on timing, for each tool and model; 0 for none")
    options = parser.parse_args()
    subjects = [each for each in map(Subject, measure.models_in(options.models)) if any(each.feeds("score"))]
    if not subjects:
        parser.error("no model has samples, which models/recipes/samples.py writes")
    results = [compare_model(subject, options) for subject in subjects]
    return any(score.fault for scores in results for name, score in scores.items() if name.startswith(OURS))


if __name__ == "__main__":
    sys.exit(main())
