# The model of Abadi et al. 2016: private PCA to 60 dimensions, then 1,000 ReLU units.
data:
  name: mnist
features:
  components: 60
  project: true
  whitening: 0.5
  share: 0.1
model:
  name: relu-mlp
  hidden: 1000
privacy:
  epsilon: 2
  delta: 1e-5
  max_grad_norm: 1
training:
  epochs: 40
  batch_size: 2048
  optimizer: adam
  cooldown: 0.7
