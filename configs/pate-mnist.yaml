# Kernel teachers on scattering features. The first 9,000 test images are the public pool.
# The number of teachers follows from epsilon.
data:
  name: mnist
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
