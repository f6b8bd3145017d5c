"""Export a trained decoder with its cache: `python models/recipes/decoder.py FOLDER`."""

import argparse
import io
from pathlib import Path

import onnx
import torch
import transformers
from build import strip_provenance

NAME = "torch_smollm2"
REPOSITORY, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"


class Step(torch.nn.Module):
    """Takes any number of new tokens and the keys and values so far. Gives the logits and the longer cache."""

    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            REPOSITORY, revision=REVISION, dtype=torch.float32, attn_implementation="eager"
        )
        self.eval()

    def cache_names(self, prefix):
        layers = range(self.model.config.num_hidden_layers)
        return [f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value")]

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    @torch.no_grad()
    def feed(self, tokens, cached):
        """The inputs for the rest of `tokens`, once the model has read the first `cached` of them."""
        config, names = self.model.config, self.cache_names("past")
        ids, positions = torch.tensor([tokens]), torch.arange(len(tokens))[None]
        mask = torch.ones_like(ids)
        past = [torch.zeros(1, config.num_key_value_heads, 0, config.head_dim)] * len(names)
        if cached:
            _, *past = self(ids[:, :cached], mask[:, :cached], positions[:, :cached], *past)
        new = {"input_ids": ids[:, cached:], "attention_mask": mask, "position_ids": positions[:, cached:]}
        return new | dict(zip(names, past, strict=True))


def export():
    step = Step()
    example = step.feed(list(range(8)), cached=5)
    pasts, presents = step.cache_names("past"), step.cache_names("present")
    axes = {
        **{name: {0: "batch", 1: "tokens"} for name in ("input_ids", "position_ids", "logits")},
        "attention_mask": {0: "batch", 1: "total"},
        **{name: {0: "batch", 2: "cached"} for name in pasts},
        **{name: {0: "batch", 2: "total"} for name in presents},
    }
    names = {"input_names": list(example), "output_names": ["logits", *presents], "dynamic_axes": axes}
    torch.onnx.export(step, tuple(example.values()), file := io.BytesIO(), opset_version=17, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    model = export()
    strip_provenance(model.graph)
    onnx.save(model, folder / f"{NAME}.onnx")
    print(f"{NAME}: {len(model.graph.node):,} nodes")


if __name__ == "__main__":
    main()
