# A small GPT in four pipeline stages, on the CPU. It learns from this project's manual.
#   stagewatch up --slots 4
#   stagewatch submit examples/laptop.yaml --follow
name: laptop
trainer:
  model: {family: gpt2, layers: 4, hidden: 64, heads: 4, seq_len: 64}
  data: {path: ../docs/run-spec.md, tokenizer: bytes, split: [9, 1, 0]}
  parallel: {pipeline: 4}
  batch: {micro: 2, global: 16}
  optimizer: {lr: 3e-3, min_lr: 3e-4, decay: cosine, unit: tokens, warmup: 1k}
  curriculum: {type: linear, start: 8, end: 64, steps: 40}
  stop: {steps: 100}
  validation: {every: 25, samples: 16}
  checkpoint: {every: 25}
