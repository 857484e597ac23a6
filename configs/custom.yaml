# Your own code. Give data.dataset and model.name, and perhaps training.loss, each as module:name.
data:
  name: custom
model:
  name: mlp
privacy:
  epsilon: 3
  delta: 1e-5
  max_grad_norm: 1
training:
  epochs: 10
  optimizer: adam
  cooldown: 0.5
