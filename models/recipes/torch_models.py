"""PyTorch models, exported through TorchScript (`torch_`) and through dynamo (`dynamo_`)."""

import io

import onnx
import torch
from torch import nn
from torch.nn import functional


def conv(inputs, width, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), activation())


def mlp(width, hidden, activation=nn.GELU):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), activation(), nn.Linear(hidden, width))


def classify(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Permuted(nn.Sequential):
    """Runs its layers with the channels last."""

    def forward(self, x):
        last = x.ndim - 1
        return super().forward(x.permute(0, *range(2, last + 1), 1)).permute(0, last, *range(1, last))


class Attention(nn.Module):
    """One fused projection makes queries, keys and values."""

    def __init__(self, width, heads, causal=False):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, tokens, width = x.shape
        qkv = self.qkv(self.norm(x)).reshape(batch, tokens, 3, self.heads, width // self.heads)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(y.transpose(1, 2).reshape(batch, tokens, width))


def transformer(width, heads, causal=False):
    return nn.Sequential(Residual(Attention(width, heads, causal)), Residual(mlp(width, 2 * width)))


def resnet():
    stages = [conv(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, width in [(8, 12), (12, 16), (16, 24)]:
        block = Residual(conv(width, width, 3), conv(width, width, 3, activation=nn.Identity))
        stages += [conv(inputs, width, 3, 1 if inputs == 8 else 2), block, nn.ReLU()]
    return nn.Sequential(*stages, classify(24))


class ShuffleUnit(nn.Module):
    def __init__(self, width):
        super().__init__()
        half = width // 2
        self.branch = nn.Sequential(conv(half, half), conv(half, half, 3, 1, half, nn.Identity), conv(half, half))

    def forward(self, x):
        batch, channels, height, width = x.shape
        kept, changed = x.chunk(2, dim=1)
        x = torch.cat([kept, self.branch(changed)], dim=1)
        return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


def shufflenet_v2():
    stages = [conv(3, 12, 3, 2)]
    for inputs, width in [(12, 24), (24, 48), (48, 64)]:
        stages += [conv(inputs, inputs, 3, 2, inputs), conv(inputs, width), ShuffleUnit(width), ShuffleUnit(width)]
    return nn.Sequential(*stages, classify(64))


class CrossStage(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        half = width // 2
        self.split, self.join = conv(inputs, width, activation=nn.SiLU), conv(3 * half, width, activation=nn.SiLU)
        self.bottleneck = Residual(conv(half, half, 3, activation=nn.SiLU), conv(half, half, 3, activation=nn.SiLU))

    def forward(self, x):
        first, second = self.split(x).chunk(2, dim=1)
        return self.join(torch.cat([first, second, self.bottleneck(second)], dim=1))


class YoloV8(nn.Module):
    """Its head predicts each side of a box as a distribution over 16 bins."""

    def __init__(self):
        super().__init__()

        def stage(inputs, width):
            return nn.Sequential(conv(inputs, width, 3, 2, activation=nn.SiLU), CrossStage(width, width))

        self.fine = nn.Sequential(conv(3, 4, 3, 2, activation=nn.SiLU), stage(4, 8), stage(8, 16))
        self.coarse, self.neck = stage(16, 24), CrossStage(40, 16)
        self.heads = nn.ModuleList(nn.Conv2d(width, 64 + 8, 1) for width in (16, 24))
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], dim=1))
        y = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, (fine, coarse), strict=True)], dim=2)
        bins, scores = y.split((64, 8), dim=1)
        sides = self.expectation(bins.view(1, 4, 16, -1).transpose(2, 1).softmax(1)).view(1, 4, -1)
        return torch.cat([sides, scores.sigmoid()], dim=1)


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(conv(3, 8, 5, 4), nn.Conv2d(8, 32, 4, 4))
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 32)), nn.Parameter(torch.randn(1, 197, 32))
        self.blocks = nn.Sequential(transformer(32, 4), transformer(32, 4), nn.LayerNorm(32))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions
        return self.head(self.blocks(x)[:, 0])


class Windows(nn.Sequential):
    """Runs its layers on 8×8 windows of a channels-last map: adjacent, shifted, or spread out as a grid."""

    def __init__(self, *layers, shift=0, grid=False):
        super().__init__(*layers)
        self.shift, self.grid = shift, grid

    def forward(self, x):
        batch, height, width, channels = x.shape
        if self.shift:
            x = x.roll((-self.shift, -self.shift), (1, 2))
        if self.grid:
            tiles = x.reshape(batch, 8, height // 8, 8, width // 8, channels).permute(0, 2, 4, 1, 3, 5)
        else:
            tiles = x.reshape(batch, height // 8, 8, width // 8, 8, channels).permute(0, 1, 3, 2, 4, 5)
        tiles = super().forward(tiles.reshape(-1, 64, channels)).reshape(tiles.shape)
        x = tiles.permute((0, 3, 1, 4, 2, 5) if self.grid else (0, 1, 3, 2, 4, 5)).reshape(x.shape)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x


def swinir():
    body = Permuted(Windows(transformer(24, 3)), Windows(transformer(24, 3), shift=4), nn.LayerNorm(24))
    return nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        Residual(body, nn.Conv2d(24, 24, 3, padding=1)),
        nn.Conv2d(24, 12, 3, padding=1),
        nn.PixelShuffle(2),
    )


def maxvit():
    stages = [conv(3, 8, 3, 2)]
    for inputs, width in [(8, 16), (16, 24)]:
        stages += [
            conv(inputs, 2 * width, activation=nn.GELU),
            conv(2 * width, 2 * width, 3, 2, 2 * width, nn.GELU),
            nn.Conv2d(2 * width, width, 1),
            Permuted(Windows(transformer(width, 2)), Windows(transformer(width, 2), grid=True)),
        ]
    return nn.Sequential(*stages, classify(24))


class RestormerBlock(nn.Module):
    """Attention between channels, then a gated depthwise feed-forward network."""

    def __init__(self, width):
        super().__init__()

        def project(outputs):
            depthwise = nn.Conv2d(outputs, outputs, 3, padding=1, groups=outputs)
            return nn.Sequential(Permuted(nn.LayerNorm(width)), nn.Conv2d(width, outputs, 1), depthwise)

        self.qkv, self.gates = project(3 * width), project(4 * width)
        self.out, self.shrink = nn.Conv2d(width, width, 1), nn.Conv2d(2 * width, width, 1)

    def forward(self, x):
        q, k, v = (part.flatten(2).unflatten(1, (2, -1)) for part in self.qkv(x).chunk(3, dim=1))
        weights = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).transpose(-2, -1)
        x = x + self.out((weights.softmax(-1) @ v).reshape(x.shape))
        gate, value = self.gates(x).chunk(2, dim=1)
        return x + self.shrink(functional.gelu(gate) * value)


def restormer():
    down = nn.Sequential(nn.Conv2d(8, 4, 3, padding=1), nn.PixelUnshuffle(2))
    up = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.PixelShuffle(2))
    body = nn.Sequential(RestormerBlock(8), Residual(down, RestormerBlock(16), up), RestormerBlock(8))
    return Residual(nn.Conv2d(3, 8, 3, padding=1), body, nn.Conv2d(8, 3, 3, padding=1))


class DualPathBlock(nn.Module):
    """One LSTM within chunks and one across them, on [batch, channels, chunk, chunks]."""

    def __init__(self, width):
        super().__init__()
        self.lstms = nn.ModuleList(nn.LSTM(width, 12, batch_first=True, bidirectional=True) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(24, width) for _ in range(2))
        self.norms = nn.ModuleList(nn.GroupNorm(1, width) for _ in range(2))

    def forward(self, x):
        for lstm, project, norm in zip(self.lstms, self.projections, self.norms, strict=True):
            rows = x.permute(0, 3, 2, 1)
            y = project(lstm(rows.flatten(0, 1))[0]).reshape(rows.shape)
            x = (x + norm(y.permute(0, 3, 2, 1))).transpose(2, 3)
        return x


class DualPathRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 24, 16, 8, 4), nn.ConvTranspose1d(24, 1, 16, 8, 4)
        self.masker = nn.Sequential(DualPathBlock(24), DualPathBlock(24), nn.PReLU(), nn.Conv2d(24, 24, 1))

    def forward(self, x):
        frames = self.encoder(x).relu()
        mask = self.masker(frames.unflatten(2, (-1, 50)).transpose(2, 3)).transpose(2, 3).flatten(2)
        return self.decoder(frames * mask.sigmoid())


class ChannelsFirst(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Conformer(nn.Module):
    def __init__(self, width=24):
        super().__init__()

        def block():
            depthwise = nn.Conv1d(width, width, 15, padding=7, groups=width)
            gated = nn.Sequential(nn.Conv1d(width, 2 * width, 1), nn.GLU(1))
            convolution = ChannelsFirst(gated, depthwise, nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1))
            return nn.Sequential(
                Residual(mlp(width, 32, nn.SiLU)),
                Residual(Attention(width, 2)),
                Residual(nn.LayerNorm(width), convolution),
                Residual(mlp(width, 32, nn.SiLU)),
            )

        self.subsample = nn.Sequential(conv(1, 8, 3, 2), conv(8, 8, 3, 2))
        self.blocks = nn.Sequential(nn.Linear(8 * 20, width), block(), block(), nn.Linear(width, 32), nn.LogSoftmax(-1))

    def forward(self, x):
        return self.blocks(self.subsample(x.unsqueeze(1)).transpose(1, 2).flatten(2))


def vocos():
    """The backbone of a vocoder: one-dimensional ConvNeXt blocks from mel frames to spectra."""
    blocks = [Residual(nn.Conv1d(32, 32, 7, padding=3, groups=32), Permuted(mlp(32, 64))) for _ in range(3)]
    head = Permuted(nn.LayerNorm(32), nn.Linear(32, 130))
    return nn.Sequential(nn.Conv1d(80, 32, 3, padding=1), Permuted(nn.LayerNorm(32)), *blocks, head)


def gpt():
    blocks = [transformer(32, 4, causal=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(128, 32), *blocks, nn.LayerNorm(32), nn.Linear(32, 128))


def build(make):
    """Norms start as zeros and ones, which would hide a misplaced axis, so they are drawn at random too."""
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if weight.ndim == 1:
                weight += 0.2 * torch.rand_like(weight) if name.endswith("var") else 0.1 * torch.randn_like(weight)
            elif weight.ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.weight *= 1.5  # or the signal fades, layer by layer, until only the biases are left
    return model


def script(make, shape, dynamic=None):
    file = io.BytesIO()
    names = {"input_names": ["input"], "output_names": ["output"], "dynamic_axes": {"input": dynamic or {}}}
    torch.onnx.export(build(make), (torch.zeros(shape),), file, opset_version=17, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def dynamo(make, shape, dynamic=None, dtype=torch.float32):
    names = {"input_names": ["input"], "output_names": ["output"], "dynamic_shapes": dynamic and (dynamic,)}
    example = (torch.zeros(shape, dtype=dtype),)
    return torch.onnx.export(build(make), example, opset_version=20, dynamo=True, verbose=False, **names).model_proto


RECIPES = {
    "dynamo_gpt": lambda: dynamo(gpt, (2, 128), {0: "batch", 1: "tokens"}, torch.int64),
    "dynamo_maxvit": lambda: dynamo(maxvit, (1, 3, 192, 256)),
    "dynamo_restormer": lambda: dynamo(restormer, (1, 3, 128, 160)),
    "dynamo_vocos": lambda: dynamo(vocos, (2, 80, 400), {0: "batch", 2: "frames"}),
    "torch_conformer": lambda: script(Conformer, (1, 600, 80), {0: "batch", 1: "frames"}),
    "torch_dprnn_lstm": lambda: script(DualPathRNN, (1, 1, 16000)),
    "torch_resnet": lambda: script(resnet, (1, 3, 224, 224), {0: "batch"}),
    "torch_shufflenetv2": lambda: script(shufflenet_v2, (1, 3, 224, 224), {0: "batch"}),
    "torch_swinir": lambda: script(swinir, (1, 3, 64, 80)),
    "torch_vit": lambda: script(VisionTransformer, (1, 3, 224, 224), {0: "batch"}),
    "torch_yolov8": lambda: script(YoloV8, (1, 3, 320, 416)),
}
