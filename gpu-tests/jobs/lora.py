"""Trains low-rank adapters on a frozen Llama."""

from torch import Tensor, nn

from jobs.common import Job, on_text
from jobs.models import llama_model


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 16) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False).to(frozen.weight)
        self.up = nn.Linear(rank, frozen.out_features, bias=False).to(frozen.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def lora() -> Job:
    model = llama_model().requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
    return on_text(model, 8, [1024], fused=True)
