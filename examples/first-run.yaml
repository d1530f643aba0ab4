# A small Llama learns Python from the standard library's source. Nothing is downloaded.
name: first-run
output: ../runs/first-run
model:
  from: tiny-llama
  init: random
  tokenizer: bytes
data:
  train: sample:python-stdlib
  seq_len: 128
train:
  steps: 300
  global_batch_size: 16
  lr: 3e-3
checkpoint:
  every_steps: 100
