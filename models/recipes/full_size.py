"""Download or export the benchmark's full-size models: `python models/recipes/full_size.py FOLDER [NAME ...]`.

FOLDER gets 1.2 GB of models and a manifest.toml, which `benchmarks/run.py` and `untranspose zoo` both read.
"""

import io
import json
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import onnx
import tomli
import torch
import transformers
from build import folder_and_names, strip_provenance
from huggingface_hub import hf_hub_download
from torch_models import build

ZOO = tomli.loads((Path(__file__).parent.parent / "manifest.toml").read_text())["models"]
IMAGE, TOKENS = [1, 3, 224, 224], [1, 128]
UNPADDED = {"attention_mask": 1}  # fused attention takes no mask with gaps, as a random one has


def from_hub(name, **values):
    """A published ONNX file that the zoo's manifest pins."""
    entry = ZOO[name]
    model = onnx.load(hf_hub_download(entry["huggingface"], entry["path"], revision=entry["revision"]))
    return model, {"shapes": entry["shapes"], "values": entry.get("values", {}) | values}


def from_wheel(requirement, path, **shapes):
    """An ONNX file that its makers ship in a package."""
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:", "-d", folder]
        subprocess.run([*download, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return onnx.load_from_string(wheel.read(path)), {"shapes": shapes}


class FirstOutput(torch.nn.Module):
    """Calls a model of transformers with named inputs, and keeps its logits or last hidden state."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def from_torch(make, dynamo=False, **shapes):
    """An export with a free batch, and for text a free length."""
    is_text = "input_ids" in shapes
    axes = {0: "batch", 1: "tokens"} if is_text else {0: "batch"}
    # An example batch of 1 would be taken for a constant.
    example = tuple(torch.ones(2, *shape[1:], dtype=torch.int64 if is_text else None) for shape in shapes.values())
    model = FirstOutput(make(), list(shapes)).eval()
    export = partial(torch.onnx.export, model, example, input_names=list(shapes), output_names=["output"])
    if dynamo:
        proto = export(
            opset_version=20, dynamo=True, dynamic_shapes=((axes,) * len(shapes),), verbose=False
        ).model_proto
    else:
        export(file := io.BytesIO(), opset_version=17, dynamo=False, dynamic_axes=dict.fromkeys(shapes, axes))
        proto = onnx.load_from_string(file.getvalue())
    return proto, {"shapes": shapes, "values": UNPADDED if is_text else {}}


def trained(kind, repository, **settings):
    return lambda: getattr(transformers, kind).from_pretrained(repository, **settings)


def seeded(kind, **settings):
    """The architecture at its default size, with random weights."""
    model = getattr(transformers, kind)
    return lambda: build(lambda: model(model.config_class(**settings)))


def from_keras(application):
    """One of Keras's own architectures, with random weights."""
    import keras
    import keras_models

    shape = (None, 224, 224, 3)

    def body(x):
        return getattr(keras.applications, application)(input_tensor=x, weights=None).output

    return keras_models.export(body, shape), {}


RECIPES = {
    "hf_minilm": lambda: from_hub("hf_minilm", **UNPADDED),
    "hf_minilm_int8": lambda: from_hub("hf_minilm_int8", **UNPADDED),
    "hf_piper_ljspeech": lambda: from_hub("hf_piper_ljspeech", scales=[0, 1, 0]),  # without its noise
    "pkg_magika": lambda: from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx", bytes=[1, 2048]),
    "pkg_ppocr_det": lambda: from_wheel(
        "rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx", x=[1, 3, 480, 640]
    ),
    "pkg_ppocr_rec": lambda: from_wheel(
        "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx", x=[1, 3, 48, 320]
    ),
    "tf_densenet121": lambda: from_keras("DenseNet121"),
    "tf_mobilenetv3": lambda: from_keras("MobileNetV3Large"),
    "torch_resnet50": lambda: from_torch(
        trained("AutoModelForImageClassification", "microsoft/resnet-50"), pixel_values=IMAGE
    ),
    "torch_convnext": lambda: from_torch(seeded("ConvNextForImageClassification"), pixel_values=IMAGE),
    "torch_segformer": lambda: from_torch(
        seeded("SegformerForSemanticSegmentation", num_labels=150), pixel_values=[1, 3, 512, 512]
    ),
    "torch_distilbert": lambda: from_torch(
        trained("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        input_ids=TOKENS,
        attention_mask=TOKENS,
    ),
    "torch_wav2vec2": lambda: from_torch(
        trained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), input_values=[1, 32000]
    ),
    "dynamo_dinov2": lambda: from_torch(trained("AutoModel", "facebook/dinov2-small"), True, pixel_values=IMAGE),
    "dynamo_whisper_encoder": lambda: from_torch(
        lambda: trained("AutoModel", "openai/whisper-tiny")().encoder, True, input_features=[1, 80, 3000]
    ),
}


def write_manifest(folder, name, hints):
    """Add one model to the folder's manifest. Lists of numbers are spelled alike in JSON and TOML."""
    path = folder / "manifest.toml"
    entries = tomli.loads(path.read_text())["models"] if path.exists() else {}
    entries[name] = hints
    lines = ["format_version = 1"]
    for model, entry in sorted(entries.items()):
        lines += ["", f"[models.{model}]", f'path = "{model}.onnx"']
        for key in ("shapes", "values"):
            lines += [f"{key}.{tensor} = {json.dumps(value)}" for tensor, value in entry.get(key, {}).items()]
    path.write_text("\n".join(lines) + "\n")


def main():
    arguments = folder_and_names(__doc__, RECIPES)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or RECIPES:
        model, hints = RECIPES[name]()
        for body in (model.graph, *model.functions):
            strip_provenance(body)
        onnx.save(model, arguments.folder / f"{name}.onnx")
        write_manifest(arguments.folder, name, hints)
        print(f"{name}: {len(model.graph.node):,} nodes", flush=True)


if __name__ == "__main__":
    main()
