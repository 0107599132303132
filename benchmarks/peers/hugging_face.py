"""One rank of what a user would write instead: a model of transformers, and a plain loop.

The variable PEER holds its options, as words: `compiled` or `liger` for the kernels, and
`grouped_mm` or `deepspeed` for the experts. It runs under FSDP2, but for DeepSpeed's experts.
"""

import os

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.peers.job import read_job, run_steps
from stagewatch.worker.engine.devices import choose_dtype, claim_device, to_device


def load(spec, options):
    if "liger" in options:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    experts = "grouped_mm" if "grouped_mm" in options else "eager"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        spec.model.pretrained, dtype=torch.float32, experts_implementation=experts
    ).train()
    if "compiled" in options:
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()
    return model


def parameter_groups(model):
    return [
        {"name": "matrices", "params": [p for p in model.parameters() if p.dim() > 1]},
        {"name": "vectors", "params": [p for p in model.parameters() if p.dim() == 1]}
        | {"weight_decay": 0.0},
    ]


def adam(groups, settings):
    return torch.optim.AdamW(
        groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True
    )


def under_fsdp(model, spec, device, microbatches):
    """The model, and what to do with each microbatch's loss."""
    policy = MixedPrecisionPolicy(choose_dtype(spec.precision, device), torch.float32)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer = adam(parameter_groups(model), spec.optimizer)

    def learn(loss, last):
        model.set_reshard_after_backward(last)
        (loss / microbatches).backward()
        if last:
            nn.utils.clip_grad_norm_(model.parameters(), spec.optimizer.clip)
            optimizer.step()
            optimizer.zero_grad()

    return model, learn


class Expert(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate_up = nn.Linear(hidden, 2 * inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(nn.functional.silu(gate) * up)


def as_deepspeed_layer(block, config):
    """DeepSpeed's MoE layer with a Mixtral block's weights, routing as that does."""
    from deepspeed.moe.layer import MoE

    layer = MoE(
        config.hidden_size,
        Expert(config.hidden_size, config.intermediate_size),
        config.num_local_experts,
        ep_size=dist.get_world_size(),
        k=config.num_experts_per_tok,
        drop_tokens=False,
        top2_2nd_expert_sampling=False,
    )
    layer.deepspeed_moe.gate.wg.weight.data = block.gate.weight.data
    own = layer.deepspeed_moe.experts.deepspeed_experts
    for number, expert in enumerate(own, dist.get_rank() * len(own)):
        expert.gate_up.weight.data.copy_(block.experts.gate_up_proj[number])
        expert.down.weight.data.copy_(block.experts.down_proj[number])
    layer.register_forward_hook(lambda _, __, outputs: outputs[0])
    return layer


def under_deepspeed(model, spec, device, microbatches):
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    from stagewatch.worker.engine.optimizer.deepspeed_zero import start_deepspeed

    start_deepspeed()
    for layer in model.model.layers:
        layer.mlp = as_deepspeed_layer(layer.mlp, model.config)
    config = {
        "train_micro_batch_size_per_gpu": spec.batch.micro,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": spec.optimizer.clip,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 2**25},
        "bf16": {"enabled": choose_dtype(spec.precision, device) == torch.bfloat16},
    }
    optimizer = adam(split(parameter_groups(model.to(device))), spec.optimizer)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def learn(loss, last):
        engine.backward(loss)
        engine.step()

    return engine, learn


def main():
    (spec, corpus), options, device = read_job(), os.environ["PEER"].split(), claim_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    micro, wave = spec.batch.micro, spec.batch.micro * dist.get_world_size()
    starts = range(micro * dist.get_rank(), spec.batch.global_, wave)
    prepare = under_deepspeed if "deepspeed" in options else under_fsdp
    model, learn = prepare(load(spec, options), spec, device, len(starts))

    def train_step(read):
        total = torch.zeros((), device=device)
        for start in starts:
            rows = to_device(corpus.train_rows(read + start, micro).tokens, device)
            inputs, targets = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
            loss = model(inputs, labels=targets, shift_labels=targets, use_cache=False).loss
            total += loss.detach()
            learn(loss, last=start == starts[-1])
        dist.all_reduce(total)
        return total.item() * micro / spec.batch.global_

    run_steps(spec, device, train_step)


if __name__ == "__main__":
    main()
