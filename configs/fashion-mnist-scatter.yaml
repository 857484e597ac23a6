# A linear model on scattering features, after Tramer and Boneh 2021, with their main directions damped.
data:
  name: fashion-mnist
features:
  name: scattering
  centre: true
  components: 100
  whitening: 1.2
  share: 0.1
model:
  name: linear
privacy:
  epsilon: 3
  delta: 1e-5
  max_grad_norm: 0.1
training:
  epochs: 40
  batch_size: 8192
  learning_rate: 8
  cooldown: 0.5
