"""The convolutional networks in PyTorch, in either memory layout, and their inference in ONNX Runtime."""

import io
import os

import timm
import torch
from on_torch import clipped_adamw, training
from torch import Tensor, nn
from torch.nn import functional
from workloads import Run

CLASSIFIERS = {"resnet18": "resnet18", "mobilenet": "mobilenetv2_100"}
WIDTHS, GROUPS, TIME = (32, 64, 128), 8, 128


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)


def normed_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), conv(inputs, outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = normed_conv(inputs, outputs)
        self.second = normed_conv(outputs, outputs)
        self.time = nn.Linear(TIME, outputs)
        self.shortcut = conv(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)


class Unet(nn.Module):
    """As in `examples/diffusion/unet.rs`."""

    def __init__(self) -> None:
        super().__init__()
        levels = list(zip(WIDTHS, WIDTHS[1:], strict=False))
        self.time = nn.Sequential(nn.Linear(TIME, TIME), nn.SiLU(), nn.Linear(TIME, TIME), nn.SiLU())
        self.stem = conv(1, WIDTHS[0])
        self.down = nn.ModuleList(Block(own, own) for own, _ in levels)
        self.downsample = nn.ModuleList(conv(own, below, stride=2) for own, below in levels)
        self.middle = nn.ModuleList(Block(WIDTHS[-1], WIDTHS[-1]) for _ in range(2))
        self.upsample = nn.ModuleList(conv(below, own) for own, below in reversed(levels))
        self.up = nn.ModuleList(Block(2 * own, own) for own, _ in reversed(levels))
        self.head = normed_conv(WIDTHS[0], 1)

    def forward(self, images: Tensor, time: Tensor) -> Tensor:
        time = self.time(time)
        x = self.stem(images)
        skips = []
        for block, downsample in zip(self.down, self.downsample, strict=True):
            skips.append(block(x, time))
            x = downsample(skips[-1])
        for block in self.middle:
            x = block(x, time)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([upsample(functional.interpolate(x, scale_factor=2)), skips.pop()], 1), time)
        return self.head(x)


def on_onnxruntime(model: nn.Module, images: Tensor) -> Run:
    import onnxruntime

    exported = io.BytesIO()
    torch.onnx.export(model, (images,), exported, input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else 0
    session = onnxruntime.InferenceSession(exported.getvalue(), options, providers=["CPUExecutionProvider"])
    inputs = {"images": images.numpy()}
    return lambda: session.run(None, inputs)


def workload(peer: str, kind: str, batch: int, side: int | None = None, mixed: bool = False) -> Run:
    name = kind.removesuffix("_train")
    model = Unet() if name == "unet" else timm.create_model(CLASSIFIERS[name])
    side = side or (28 if name == "unet" else 224)
    images = torch.rand(batch, 1 if name == "unet" else 3, side, side)
    if peer == "onnxruntime":
        return on_onnxruntime(model.eval(), images)
    layout = torch.channels_last if peer.endswith("-last") else torch.contiguous_format
    model = model.to(memory_format=layout)
    images = images.to(memory_format=layout)
    if kind == name:
        forward = torch.compile(model.eval(), options={"freezing": True}) if "-compile" in peer else model.eval()
        run: Run = torch.no_grad()(lambda: forward(images))
        return run

    labels = torch.randint(1000, (batch,))
    noise = torch.randn_like(images)
    time = torch.randn(batch, TIME)

    def loss() -> Tensor:
        if name == "unet":
            return functional.mse_loss(model(images, time), noise)
        return functional.cross_entropy(model(images), labels)

    return training(loss, clipped_adamw(model, 1e-3), model, "-compile" in peer, mixed)
