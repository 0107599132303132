# Fine-tunes a pretrained model. Its dimensions and tokenizer come from the Hugging Face hub.
#   stagewatch submit examples/finetune.yaml --follow --set trainer.data.path=my-texts.jsonl
#   stagewatch export finetune tuned/
name: finetune
trainer:
  model: {pretrained: distilbert/distilgpt2, seq_len: 128, dropout: 0.1}
  data: {path: ../docs/run-spec.md, split: [9, 1, 0]}
  batch: {micro: 2, global: 4}
  optimizer: {lr: 5e-5, weight_decay: 0.01, decay: linear, warmup: 5}
  stop: {steps: 30}
  validation: {every: 10, samples: 2}
