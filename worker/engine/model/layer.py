"""One transformer layer. Activations are [rows, this rank's positions, hidden]."""

from collections.abc import Callable

import torch
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, nn
from torch.nn import functional

from stagewatch.config.architecture import Architecture

from .collectives import enter_shards
from .dropout import Dropout
from .parts import Blueprint, ColumnLinear, Norm, RowLinear

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of llama's rotary positions."""
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class Layer(nn.Module):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.attn_norm = Norm(plan)
        self.attn = Attention(plan)
        self.mlp_norm = Norm(plan)
        self.mlp = FeedForward(plan)

    def forward(self, x: Tensor, rotation: Rotation | None, dropout: Dropout) -> Tensor:
        x = x + dropout(self.attn(self.attn_norm(x), rotation, dropout), "attention")
        return x + dropout(self.mlp(self.mlp_norm(x)), "mlp")


class FeedForward(nn.Module):
    """GELU for gpt2, SwiGLU for llama."""

    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        self.tensor = plan.topology.tensor
        self.gate = None if plan.gpt2 else ColumnLinear(plan, plan.arch.ffn_hidden)
        self.up = ColumnLinear(plan, plan.arch.ffn_hidden)
        self.down = RowLinear(plan, plan.arch.ffn_hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = enter_shards(x, self.tensor)
        if self.gate is None:
            inner = functional.gelu(self.up(x), approximate="tanh")
        else:
            inner = functional.silu(self.gate(x)) * self.up(x)
        output: Tensor = self.down(inner)
        return output


class Attention(nn.Module):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        arch, sequence = plan.arch, plan.topology.sequence
        self.tensor = plan.topology.tensor
        self.head_size = arch.head_size
        self.q = ColumnLinear(plan, arch.hidden)
        self.k = ColumnLinear(plan, arch.kv_hidden)
        self.v = ColumnLinear(plan, arch.kv_hidden)
        self.out = RowLinear(plan, arch.hidden)
        self.attend = _attend if sequence.size == 1 else _ulysses(sequence.group)

    def forward(self, x: Tensor, rotation: Rotation | None, dropout: Dropout) -> Tensor:
        x = enter_shards(x, self.tensor)
        heads = (*x.shape[:2], -1, self.head_size)
        q, k, v = self.q(x).view(heads), self.k(x).view(heads), self.v(x).view(heads)
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        output: Tensor = self.out(self.attend(q, k, v, dropout.prepare_attention()).flatten(2))
        return output


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Fused causal attention on [rows, positions, heads, head size]."""
    return functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        dropout_p=dropout,
        is_causal=True,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def _ulysses(group: torch.distributed.ProcessGroup) -> Attend:
    """Attention that trades its share of the positions for a share of the heads, and back."""
    attention = DistributedAttention(_attend, group, scatter_idx=2, gather_idx=1)

    def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        output: Tensor = attention(q, k, v, batch_dim_idx=0, dropout=dropout)
        return output

    untraced: Attend = torch.compiler.disable(attend)
    return untraced


def rotation_at(positions: Tensor, arch: Architecture, dtype: torch.dtype) -> Rotation:
    """Angles are computed in fp32, since 16 bits cannot tell distant positions apart."""
    exponents = torch.arange(0, arch.head_size, 2, device=positions.device) / arch.head_size
    angles = torch.outer(positions.float(), 1 / arch.rope_theta**exponents).unsqueeze(1)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos, torch.cat([second, first], -1), sin)
