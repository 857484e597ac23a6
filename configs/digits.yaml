# scikit-learn's 8x8 handwritten digits. Needs no network, and takes seconds.
data:
  name: digits
model:
  name: linear
privacy:
  epsilon: 8
  delta: 1e-5
  max_grad_norm: 1
training:
  epochs: 40
  batch_size: 256
  learning_rate: 0.3
  cooldown: 0.5
