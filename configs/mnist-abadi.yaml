# The model of Abadi et al. 2016: private PCA to 60 dimensions, then 1,000 ReLU units.
# The batch and the steps are left to follow from epsilon.
data:
  name: mnist
features:
  centre: true
  components: 60
  project: true
  share: 0.05
model:
  name: relu-mlp
  hidden: 1000
privacy:
  epsilon: 2
  delta: 1e-5
  max_grad_norm: 1
training:
  learning_rate: 1.4
  cooldown: 0.7
