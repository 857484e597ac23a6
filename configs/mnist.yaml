# A small tanh CNN, after Tramer and Boneh 2021.
# Downloads the data, unless data.path names a folder with the IDX files.
data:
  name: mnist
model:
  name: cnn
privacy:
  epsilon: 3
  delta: 1e-5
  max_grad_norm: 0.1
training:
  epochs: 40
  batch_size: 2048
  learning_rate: 2
  cooldown: 0.5
