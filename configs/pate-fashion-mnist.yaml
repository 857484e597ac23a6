# As pate-mnist, on Fashion-MNIST.
data:
  name: fashion-mnist
  public: 0.9
features:
  name: scattering
  components: 300
teachers:
  model: kernel
  ridge: 0.01
aggregator:
  queries: 150
student:
  model: kernel
  ridge: 0.5
privacy:
  epsilon: 2
  delta: 1e-5
