"""One transformer layer. Activations are [rows, this rank's positions, hidden]."""

from torch import Tensor, nn

from .attention import Options, attend, ulysses
from .collectives import enter_shards
from .context import Context
from .experts import Experts
from .parts import AllHeadsNorm, Blueprint, ColumnLinear, HeadNorm, Norm, RowLinear


class Layer(nn.Module):
    def __init__(self, plan: Blueprint, number: int) -> None:
        super().__init__()
        arch, traits = plan.arch, plan.arch.traits

        def norm(wanted: bool) -> Norm | None:
            return Norm(plan) if wanted else None

        self.parallel = arch.parallel_residual
        self.attn_norm = norm(traits.norm_before)
        self.attn = Attention(plan, arch.sliding_window if number in arch.window_layers else None)
        self.attn_output_norm = norm(traits.norm_after)
        self.mlp_norm = norm(traits.norm_before)
        self.experts = Experts(plan) if number in arch.expert_layers else None
        self.mlp = None if self.experts else FeedForward(plan)
        self.mlp_output_norm = norm(traits.norm_after)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        attended = self.attn(_through(self.attn_norm, x), context)
        y = x + context.dropout(_through(self.attn_output_norm, attended), "attention")
        feed_forward = self.experts or self.mlp
        assert feed_forward is not None
        fed = feed_forward(_through(self.mlp_norm, x if self.parallel else y), context)
        return y + context.dropout(_through(self.mlp_output_norm, fed), "mlp")


class FeedForward(nn.Module):
    def __init__(self, plan: Blueprint) -> None:
        super().__init__()
        width, bias = plan.arch.ffn_hidden, plan.arch.mlp_bias
        self.tensor, self.activate = plan.topology.tensor, plan.operations.activate
        self.gate = ColumnLinear(plan, width, bias) if plan.arch.traits.gated else None
        self.up = ColumnLinear(plan, width, bias)
        self.down = RowLinear(plan, width, bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = enter_shards(x, self.tensor)
        gate = self.gate(x) if self.gate else None
        output: Tensor = self.down(self.activate(self.up(x), gate))
        return output


class Attention(nn.Module):
    def __init__(self, plan: Blueprint, window: int | None) -> None:
        super().__init__()
        arch, sequence = plan.arch, plan.topology.sequence
        self.tensor, self.rotate = plan.topology.tensor, plan.operations.rotate
        self.head_size, self.window = arch.head_size, window
        self.scale = arch.attention_scalar**-0.5
        self.q = ColumnLinear(plan, arch.query_hidden, arch.attention_bias)
        self.k = ColumnLinear(plan, arch.kv_hidden, arch.attention_bias)
        self.v = ColumnLinear(plan, arch.kv_hidden, arch.attention_bias)
        self.q_norm = _query_key_norm(plan, arch.query_hidden)
        self.k_norm = _query_key_norm(plan, arch.kv_hidden)
        self.out = RowLinear(plan, arch.query_hidden, arch.output_bias)
        self.attend = attend if sequence.size == 1 else ulysses(sequence.group)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = enter_shards(x, self.tensor)
        heads = (*x.shape[:2], -1, self.head_size)
        q, k, v = self.q(x).view(heads), self.k(x).view(heads), self.v(x).view(heads)
        q, k = _through(self.q_norm, q), _through(self.k_norm, k)
        if context.rotation:
            q, k = self.rotate(q, *context.rotation), self.rotate(k, *context.rotation)
        dropout = context.dropout.prepare_attention()
        options = Options(self.scale, dropout, self.window, context.microbatch.documents)
        output: Tensor = self.out(self.attend(q, k, v, options).flatten(2))
        return output


def _query_key_norm(plan: Blueprint, width: int) -> nn.Module | None:
    if plan.arch.qk_norm == "all":
        return AllHeadsNorm(plan, width)
    return HeadNorm(plan) if plan.arch.qk_norm == "head" else None


def _through(norm: nn.Module | None, x: Tensor) -> Tensor:
    normed: Tensor = norm(x) if norm else x
    return normed
