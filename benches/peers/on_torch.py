"""The workloads in PyTorch, with fused attention and fused optimizers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import CONTEXT, HEADS, HIDDEN, LAYERS, VOCAB, WIDTH, Run


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attn_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class Gpt(nn.Module):
    def __init__(self, vocab: int, context: int, width: int, blocks: list[Block], tied: bool = False) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Parameter(torch.empty(context, width))
        head = nn.Linear(width, vocab, bias=not tied)
        if tied:
            head.weight = self.tokens.weight
        self.rest = nn.Sequential(*blocks, nn.LayerNorm(width), head)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, text: Tensor) -> Tensor:
        return self.rest(self.tokens(text) + self.positions)


def captured(run: Run) -> Run:
    """All of a run as one CUDA graph. It compiles and sets its optimizer up beforehand, on the stream that is captured."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream):
        run()

    def replay() -> Run:
        graph.replay()
        return run  # It owns the tensors that the graph works on.

    return replay


def on_device(device: str, build: Callable[[], Run], as_graph: bool) -> Run:
    """A GPU has only queued its work when a run returns."""
    backend = torch.get_device_module(torch.device(device))
    backend.set_device(torch.device(device).index or 0)
    with torch.device(device):
        run = build()
    if as_graph:
        run = captured(run)

    def finished() -> None:
        run()
        backend.synchronize(device)

    return finished


def autocast(model: nn.Module, mixed: bool) -> torch.autocast:
    """A CUDA graph cannot hold the cache of cast weights."""
    return torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=mixed, cache_enabled=False)


def clipped_adamw(model: nn.Module, rate: float) -> Run:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, fused=True, capturable=trained[0].is_cuda)

    def update() -> None:
        nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()

    return update


def training(loss_of: Callable[[], Tensor], update: Run, model: nn.Module, compiled: bool, mixed: bool = False) -> Run:
    if compiled:
        loss_of = torch.compile(loss_of)

    def step() -> Tensor:
        model.zero_grad()
        with autocast(model, mixed):
            loss = loss_of()
        loss.backward()
        update()
        return loss.detach()

    return step


def language_model(model: Gpt, batch: int, compiled: bool, mixed: bool) -> Run:
    text, following = torch.randint(model.tokens.num_embeddings, (2, batch, len(model.positions)))

    def loss() -> Tensor:
        return functional.cross_entropy(model(text).flatten(0, 1), following.flatten())

    return training(loss, clipped_adamw(model, 3e-4), model, compiled, mixed)


def tiny_lm(batch: int, dropout: float, compiled: bool = False, mixed: bool = False) -> Run:
    blocks = [Block(WIDTH, HEADS, HIDDEN, dropout) for _ in range(LAYERS)]
    return language_model(Gpt(VOCAB, CONTEXT, WIDTH, blocks), batch, compiled, mixed)


def gpt2_train(batch: int, compiled: bool = False, mixed: bool = False) -> Run:
    blocks = [Block(768, 12, 3072, 0.0) for _ in range(12)]
    return language_model(Gpt(50304, 1024, 768, blocks, tied=True), batch, compiled, mixed)


def mlp(batch: int, compiled: bool = False) -> Run:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, fused=True)
    images, labels = torch.rand(batch, 784), torch.randint(10, (batch,))
    return training(lambda: functional.cross_entropy(model(images), labels), optimizer.step, model, compiled)


def lstm_train(batch: int, compiled: bool = False, mixed: bool = False) -> Run:
    """Time comes first, which is what oneDNN's kernel takes without a copy."""
    tokens, lstm, head = nn.Embedding(100, 64), nn.LSTM(64, 128), nn.Linear(128, 100)
    model = nn.ModuleList([tokens, lstm, head])
    text = torch.randint(100, (201, batch))

    def loss() -> Tensor:
        return functional.cross_entropy(head(lstm(tokens(text[:-1]))[0]).flatten(0, 1), text[1:].flatten())

    return training(loss, clipped_adamw(model, 1e-3), model, compiled, mixed)


def per_example(batch: int, compiled: bool = False) -> Run:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    inputs, labels = torch.randn(batch, 64), torch.randint(10, (batch,))

    def loss(weights: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(torch.func.functional_call(model, weights, (x,)), label)

    gradients = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    run = torch.compile(gradients) if compiled else gradients
    return lambda: run(weights, inputs, labels)


def chain(side: int, compiled: bool = False) -> Run:
    a, b, c = torch.randn(side, side), torch.randn(side, side), torch.randn(side)

    def run() -> Tensor:
        return (torch.tanh(a * b + c) * torch.sigmoid(a) + 0.5 * b).sum(-1)

    return torch.compile(run) if compiled else run


def gemm(m: int, k: int, n: int) -> Run:
    a, b, product = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
    return lambda: torch.mm(a, b, out=product)
