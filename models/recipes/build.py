"""Export the zoo's models: `python models/recipes/build.py [NAME ...] [--out FOLDER]`."""

import argparse
import hashlib
import importlib
from pathlib import Path

import onnx

# A model's name starts with its exporter. Frameworks load slowly, so only those asked for are imported.
MODULES = {
    "tf": "keras_models",
    "tfraw": "keras_models",
    "tflite": "keras_models",
    "jax": "jax_models",
    "torch": "torch_models",
    "dynamo": "torch_models",
}


def strip_provenance(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Drop the stack traces and file paths that exporters attach; they differ from machine to machine."""
    parts = [body, *body.node, *body.value_info]
    if isinstance(body, onnx.GraphProto):
        parts += [*body.input, *body.output, *body.initializer]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in body.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                strip_provenance(attribute.g)


def folder_and_names(description, recipes):
    """The command line of a script that writes some of `recipes` into a folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(recipes)} (default: all)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in recipes]:
        parser.error(f"no recipe is named {', '.join(unknown)}")
    return arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="models, or exporters such as `jax` (default: all)")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    for wanted in arguments.names or MODULES:
        module = MODULES.get(wanted.partition("_")[0])
        recipes = importlib.import_module(module).RECIPES if module else {}
        names = [name for name in recipes if wanted in (name, name.partition("_")[0])]
        if not names:
            parser.error(f"no recipe is named {wanted}")
        for name in names:
            model = recipes[name]()
            for body in (model.graph, *model.functions):
                strip_provenance(body)
            data = model.SerializeToString(deterministic=True)
            (arguments.out / f"{name}.onnx").write_bytes(data)
            print(f"{name}: {len(data):,} bytes, sha256 {hashlib.sha256(data).hexdigest()}", flush=True)


if __name__ == "__main__":
    main()
