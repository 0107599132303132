"""What becomes of the Megatron flags that have no key in a run spec."""

from .ledger import matches

# They change speed, memory, logging or bookkeeping, and not what the model learns.
_NO_EFFECT = """
    local-rank deepspeed deepspeed-mpi deepscale distributed-backend distributed-timeout-minutes
    log-* no-log-* tensorboard-* wandb-* timing-log-* logging-level *one-logger* codecarbon-dir
    no-barrier-with-level-1-timing profile* use-pytorch-profiler record-memory-history
    memory-snapshot-path replica-id
    data-impl data-cache-path num-workers mmap-warmup no-mmap-bin-files dataloader-type
    valid-num-workers num-dataset-builder-threads no-create-attention-mask-in-dataloader
    merge-file tokenizer-type make-vocab-size-divisible-by no-pad-vocab trust-remote-code
    no-*-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl use-flash-attn*
    attention-backend no-persist-layer-norm use-fused-rmsnorm transformer-impl use-mcore-models
    use-legacy-models no-query-key-layer-scaling apply-query-key-layer-scaling
    attention-softmax-in-fp32 accumulate-allreduce-grads-in-fp32 grad-reduce-in-bf16
    fp16-lm-cross-entropy deterministic-mode ds-fused-adam cpu-optimizer cpu-torch-adam
    use-cpu-initialization lazy-mpu-init DDP-impl ddp-* *contiguous-buffers-in*
    no-scatter-gather-tensors-in-pipeline no-async-tensor-model-parallel-allreduce
    overlap-* no-overlap-* tp-comm-* no-align-* sequence-parallel force-ds-sequence-parallel
    use-distributed-optimizer no-pipeline-parallel pp-partition-method sync-tp-duplicated-parameters
    decoder-*-pipeline-num-layers account-for-*-in-pipeline-split
    empty-unused-memory-level manual-gc* use-pin-memory remote-device
    zero-reduce-* zero-contigious-gradients zero-allgather-bucket-size
    deepspeed-activation-checkpointing partition-activations contigious-checkpointing
    checkpoint-in-cpu synchronize-each-layer checkpoint-num-layers recompute-num-layers
    recompute-method activations-checkpoint-num-layers distribute-*-activations
    ckpt-* no-ckpt-* use-dist-ckpt dist-ckpt-* auto-detect-ckpt-format async-save
    universal-checkpoint no-save-* no-load-* override-*-scheduler use-checkpoint-*-scheduler
    use-checkpoint-args exit-signal-handler exit-on-missing-checkpoint adlr-autoresume*
    kill-switch-path abort-on-unmet-fused-kernel-constraints no-check-for-nan-in-loss-and-grad
    data-efficiency-curriculum-learning
    distributed-timeout-* inprocess-* ft-* enable-ft-package calc-ft-timeouts rerun-mode
    *straggler* *flight-recorder-* otel-* app-tag-* nvtx-ranges record-shapes pytorch-profiler-*
    use-nsys-profiler config-logger-dir check-for-* check-weight-hash-* train-sync-interval
    *cuda-graph* te-rng-tracker use-te-* enable-experimental disable-jit-fuser
    disable-bf16-reduced-precision-matmul fused-* recompute-modules
    cpu-offloading* optimizer-cpu-offload optimizer-offload-fraction no-pin-* offload-modules
    fine-grained-activation-offloading use-torch-optimizer-for-cpu-offload
    use-megatron-fsdp use-torch-fsdp2 fsdp-* data-parallel-sharding-strategy
    num-distributed-optimizer-instances init-model-with-meta-device
    use-nccl-ub use-sharp nccl-communicator-config-path high-priority-stream-groups
    *-gloo-process-groups use-tp-pp-dp-mapping use-ring-exchange-p2p no-tp-comm-* cp-comm-type
    hierarchical-context-parallel-sizes pipeline-model-parallel-comm-backend
    pipeline-model-parallel-layout microbatch-group-size-* defer-embedding-wgrad-compute
    wgrad-deferral-limit delay-wgrad-compute no-clone-scatter-output-in-embedding
    calculate-per-token-loss eval-micro-batch-size
    async-ckpt-* async-strategy use-persistent-ckpt-worker non-persistent-* replication*
    use-mp-args-from-checkpoint-args no-use-tokenizer-model-from-checkpoint-args exit-signal*
    dataloader-fast-cache-load dataloader-defer-npy-index-mmap mid-level-dataset-surplus
    object-storage-cache-path null-tokenizer-* tiktoken-* tokenizer-hf-* legacy-tokenizer
"""
# Their values are never used, so a variable may stand for one.
_IDLE_VALUES = """
    load local-rank merge-file num-workers distributed-* *-dir *-cache-path log-interval
    wandb-* app-tag-* one-logger-project one-logger-run-name exit-interval tensorboard-*
"""
# Scripts pass these to dense models too. They matter only with --num-experts above 1.
EXPERT_OPTIONS = """
    moe-* topk expert-interval mlp-type use-tutel create-moe-param-group
    disable-moe-* expert-*-parallel-size enable-expert-tensor-parallelism
"""

# Flags that are harmless at these values, and unsupported at any other.
_NEUTRAL = {
    "num-experts": "1",
    "optimizer": "adam adamw",
    "vocab-extra-ids": "0",
    "weight-decay-incr-style": "constant",
    "lr-warmup-init": "0 0.0",
    "sample-rate": "1 1.0",
    "rope-type": "rope",
    "softmax-type": "vanilla",
    "main-grads-dtype": "fp32",
    "main-params-dtype": "fp32",
    "exp-avg-dtype": "fp32",
    "exp-avg-sq-dtype": "fp32",
}

_UNSUPPORTED = {
    "optimizer use-bnb-optimizer sgd-momentum": "the optimizer is always AdamW",
    "reset-position-ids reset-attention-mask": "documents are isolated with both flags or neither",
    "eod-mask-loss": "the loss covers every token of a text",
    "rotary-interleaved rotary-seq-len-*": "the trainer has no such rotary positions",
    "start-weight-decay end-weight-decay weight-decay-incr-style": "weight decay is constant",
    "lr-warmup-init": "a warm-up starts from 0",
    "fp8* fp32-residual-connection": "the precision is fp32, bf16 or fp16 throughout",
    "apply-residual-connection-post-layernorm apply-layernorm-1p "
    "squared-relu onnx-safe init-method-xavier-uniform vocab-extra-ids": (
        "the imported families do not have this"
    ),
    "multi-latent-attention *-lora-rank qk-* v-head-dim window-* softmax-* mtp-* mup-* use-mup "
    "attention-output-gate attn-logit-softcapping quick-geglu no-rope-freq hybrid-* spec "
    "embedding-init-method-std": "no model family has this",
    "rope-type rotary-scaling-factor yarn-* mscale*": "leave it out, and set model.rope_scaling",
    "decoupled-* muon-* lion-* apply-wd-to-qk-layernorm": "one AdamW setting covers all weights",
    "*-dtype use-precision-aware-optimizer fp4* first-last-layers-bf16": (
        "master weights and Adam's state are fp32"
    ),
    "decrease-batch-size-if-needed": "the batch is never changed to fit the layout",
    "iterations-to-skip skip-train-iteration-range": "use data.skip, which counts samples",
    "openai-gelu": "the llama family has SwiGLU",
    "random-ltd* kd* mos *-teacher": "token dropping and distillation are not supported",
    "train-data-path valid-data-path test-data-path *-weighted-split-paths* sample-rate "
    "data-args-path per-split-data-args-path mock-data": "give one --data-path, with --split",
    "eval-only skip-train inference ds-inference": "only training is supported",
}

# They are left out, and the user should know.
NOT_CARRIED_OVER = {
    "--load": "Megatron's checkpoints cannot be loaded, so the run starts from fresh weights. "
    "To continue, convert them to Hugging Face format and set model.pretrained",
    "--finetune": "set model.pretrained to the weights, in Hugging Face format",
    "--pretrained-checkpoint": "set model.pretrained to the weights, in Hugging Face format",
    "--exit-interval": "the run goes on to its stop rule; stop.minutes pauses it by time",
}


def has_no_effect(flag: str, value: str) -> bool:
    name = flag.removeprefix("--")
    if name in _NEUTRAL:
        return set(value.lower().split()) <= set(_NEUTRAL[name].split())
    return matches(name, _NO_EFFECT + EXPERT_OPTIONS)


def takes_idle_value(flag: str) -> bool:
    return matches(flag.removeprefix("--"), _IDLE_VALUES)


def why_unsupported(flag: str) -> str | None:
    name = flag.removeprefix("--")
    return next((why for names, why in _UNSUPPORTED.items() if matches(name, names)), None)
