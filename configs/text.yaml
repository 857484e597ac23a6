# Classifying text in CSV, TSV or JSON Lines. Give data.path, and the columns if they have other names.
data:
  name: text
  text: text
  target: label
model:
  name: distilbert/distilbert-base-uncased
  tune: lora
privacy:
  epsilon: 8
  delta: 1e-5
training:
  epochs: 3
  optimizer: adam
  cooldown: 0.5
