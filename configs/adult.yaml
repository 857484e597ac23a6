# UCI Adult, tuned for epsilon 1. Give data.path=adult.data and data.test_path=adult.test, as UCI has them.
data:
  name: tabular
  header: [age, workclass, fnlwgt, education, education-num, marital-status, occupation, relationship, race, sex,
           capital-gain, capital-loss, hours-per-week, native-country, income]
  target: income
model:
  name: mlp
  hidden: 32
privacy:
  epsilon: 1
  delta: 1e-5
  max_grad_norm: 3
training:
  epochs: 40
  batch_size: 2048
  learning_rate: 0.01
  optimizer: adam
  cooldown: 0.7
