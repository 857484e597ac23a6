# A private table, and public rows with the same columns. Give data.path, data.target and data.test_path.
data:
  name: tabular
  public: 0.5
teachers:
  model: linear
  ridge: 0.1
  steps: 100
  learning_rate: 0.05
aggregator:
  queries: 500
student:
  model: linear
  ridge: 0.1
  selection: random
  semi_supervised: none
privacy:
  epsilon: 3
  delta: 1e-5
