# Images in class folders or an .npz file. Give data.path; model.name may be a pretrained backbone.
data:
  name: images
model:
  name: cnn
  hidden: 64
privacy:
  epsilon: 8
  delta: 1e-5
training:
  epochs: 20
  optimizer: adam
  cooldown: 0.5
