# Neural teachers and student on pixels. Scattering features only join the public images into a graph.
data:
  name: mnist
  public: 0.9
features:
  name: pixels
  components: null
teachers:
  model: cnn
  ridge: 0.01
  steps: 200
  learning_rate: 0.01
  shift: 1
aggregator:
  queries: 150
student:
  model: cnn
  ridge: 0.5
  hidden: 64
  steps: 4000
  batch_size: 128
  learning_rate: 0.003
  shift: 2
  graph: scattering
privacy:
  epsilon: 2
  delta: 1e-5
