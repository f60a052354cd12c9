"""A mixture of experts, as a loop over the experts that gives each only its own tokens, and `topk`, in PyTorch."""

import torch
from on_torch import training
from torch import Tensor, nn
from torch.nn import functional
from workloads import Run

TOKENS, HIDDEN_SIZE, INTERMEDIATE_SIZE, CHOSEN, LINE = 2048, 256, 512, 2, 1024


class Expert(nn.Module):
    """With weights of its own: each slice of one stack would get a gradient as large as the stack."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up = nn.Linear(HIDDEN_SIZE, 2 * INTERMEDIATE_SIZE, bias=False)
        self.down = nn.Linear(INTERMEDIATE_SIZE, HIDDEN_SIZE, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up)


class Mixture(nn.Module):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(TOKENS, HIDDEN_SIZE))
        self.router = nn.Linear(HIDDEN_SIZE, experts, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(experts))

    def forward(self, target: Tensor) -> Tensor:
        probabilities = self.router(self.tokens).softmax(-1)
        weights, choices = probabilities.topk(CHOSEN)
        weights = weights / weights.sum(-1, keepdim=True)
        order, counts = choices.flatten().argsort(), choices.flatten().bincount(minlength=len(self.experts))
        sources = order // CHOSEN
        groups = self.tokens.index_select(0, sources).split(counts.tolist())
        outputs = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True)])
        mixed = torch.zeros_like(target).index_add(0, sources, outputs * weights.flatten()[order, None])
        balance = len(self.experts) * (counts / TOKENS * probabilities.mean(0)).sum()
        return functional.mse_loss(mixed, target) + 0.01 * balance


def moe_train(experts: int, compiled: bool, mixed: bool) -> Run:
    model, target = Mixture(experts), torch.randn(TOKENS, HIDDEN_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if compiled:
        # The sizes of the groups change from step to step, so the whole would be compiled again and again.
        for expert in model.experts:
            expert.compile(dynamic=True)
    return training(lambda: model(target), optimizer.step, model, False, mixed)


def topk(chosen: int, compiled: bool) -> Run:
    x = torch.randn(TOKENS, LINE, requires_grad=True)

    def total() -> Tensor:
        return x.topk(chosen).values.square().sum()

    run = torch.compile(total) if compiled else total
    return lambda: torch.autograd.grad(run(), x)


def workload(kind: str, size: int, compiled: bool, mixed: bool) -> Run:
    return topk(size, compiled) if kind == "topk" else moe_train(size, compiled, mixed)
