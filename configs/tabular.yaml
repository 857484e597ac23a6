# A table in CSV, TSV, Excel or Parquet. Give data.path and data.target. Nothing here is tuned.
data:
  name: tabular
model:
  name: mlp
  hidden: 32
privacy:
  epsilon: 3
  delta: 1e-5
training:
  optimizer: adam
  cooldown: 0.7
