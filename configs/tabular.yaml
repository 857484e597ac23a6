# A table in CSV, TSV or Parquet. Give data.path and data.target.
data:
  name: tabular
model:
  name: mlp
  hidden: 32
privacy:
  epsilon: 3
  delta: 1e-5
  max_grad_norm: 1
training:
  epochs: 20
  optimizer: adam
  cooldown: 0.7
