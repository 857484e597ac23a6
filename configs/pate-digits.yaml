# scikit-learn's 8x8 digits. Needs no network, and takes seconds.
data:
  name: digits
  public: 0.5
features:
  name: pixels
  components: 20
  whitening: 0.5
teachers:
  model: kernel
  ridge: 0.01
  count: 70
  jobs: 1
aggregator:
  queries: 70
student:
  model: kernel
  ridge: 0.1
privacy:
  epsilon: 8
  delta: 1e-5
