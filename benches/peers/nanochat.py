"""The model of `examples/pretrain` in PyTorch, with Muon on stacks of matrices."""

from collections import defaultdict

import torch
from on_torch import training
from torch import Tensor, nn
from torch.nn import functional
from workloads import Run

VOCAB, LENGTH, WIDTH, HEADS, KV_HEADS, HEAD_DIM, LAYERS, BOS = 1024, 256, 128, 4, 2, 32, 4, 0


def norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, HEADS * HEAD_DIM, bias=False)
        self.key, self.value = (nn.Linear(WIDTH, KV_HEADS * HEAD_DIM, bias=False) for _ in range(2))
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return norm(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

        normed = norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, mask, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(norm(x)).relu().square())


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        angles = torch.outer(torch.arange(LENGTH), 1e4 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        documents = (inputs == BOS).cumsum(1)
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        x = norm(self.embed(inputs))
        for block in self.blocks:
            x = block(x, self.cos, self.sin, mask)
        logits = (self.head(norm(x)) / 15).tanh() * 15
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def adamw(self) -> torch.optim.AdamW:
        weights = [self.embed.weight, self.head.weight]
        return torch.optim.AdamW(weights, 0.004, (0.8, 0.95), weight_decay=0.0, fused=True, capturable=weights[0].is_cuda)


def muon_change(gradients: Tensor, momentum: Tensor) -> Tensor:
    """For a stack of matrices. That is faster than `torch.optim.Muon`, which takes them one by one."""
    x = gradients.lerp(momentum.lerp_(gradients, 0.05), 0.95)
    rows, columns = x.shape[1:]
    x = x.mT if rows > columns else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if rows > columns else x) * (0.02 * max(1, rows / columns) ** 0.5)


def nanochat_train(batch: int, compiled: bool = False, mixed: bool = False) -> Run:
    model = Gpt()
    inputs, targets = torch.randint(VOCAB, (2, batch, LENGTH))
    adamw = model.adamw()
    by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for weights in model.blocks.parameters():
        by_shape[weights.shape].append(weights)
    stacks = [(group, torch.zeros(len(group), *shape)) for shape, group in by_shape.items()]
    change = torch.compile(muon_change, dynamic=False) if compiled else muon_change

    @torch.no_grad()
    def update() -> None:
        adamw.step()
        for group, momentum in stacks:
            gradients = torch.stack([weights.grad for weights in group if weights.grad is not None])
            torch._foreach_sub_(group, list(change(gradients, momentum)))

    return training(lambda: model(inputs, targets), update, model, compiled, mixed)
