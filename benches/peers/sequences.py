"""The CTC loss and two recurrences in PyTorch, at the sizes of `workloads/sequences.rs`."""

import torch
from on_torch import training
from torch import Tensor, nn
from torch.nn import functional
from workloads import Run

FRAMES, CLASSES, LABELS = 250, 32, 50
RNN_STEPS, ODE_STEPS = 200, 100


def ctc(batch: int) -> Run:
    """Time comes first, which is what the kernel takes."""
    log_probabilities = torch.randn(FRAMES, batch, CLASSES).log_softmax(-1).requires_grad_()
    targets = torch.randint(1, CLASSES, (batch, LABELS))
    lengths = [FRAMES] * batch, [LABELS] * batch
    return lambda: torch.autograd.grad(functional.ctc_loss(log_probabilities, targets, *lengths), log_probabilities)


def scan_rnn(batch: int) -> Run:
    """`nn.RNN` has the loop in C++, and takes the inputs of all steps in one product."""
    model, inputs = nn.RNN(64, 128), torch.randn(RNN_STEPS, batch, 64)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    return training(lambda: model(inputs)[0].square().mean(), optimizer.step, model, compiled=False)


def scan_ode(batch: int) -> Run:
    field, first = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2)), torch.randn(batch, 2)
    optimizer = torch.optim.Adam(field.parameters(), 1e-3, fused=True)

    def loss() -> Tensor:
        z, h = first, 1 / ODE_STEPS
        for _ in range(ODE_STEPS):
            k1 = field(z)
            k2 = field(z.add(k1, alpha=h / 2))
            k3 = field(z.add(k2, alpha=h / 2))
            k4 = field(z.add(k3, alpha=h))
            z = z.add((k1 + k4).add(k2 + k3, alpha=2), alpha=h / 6)
        return functional.mse_loss(z, first.flip(1))

    return training(loss, optimizer.step, field, compiled=False)
