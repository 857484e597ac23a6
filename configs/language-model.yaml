# A causal language model of text in CSV, TSV, JSON Lines or plain lines. Give data.path.
data:
  name: language-model
  text: text
model:
  name: distilbert/distilgpt2
  tune: lora
privacy:
  epsilon: 8
  delta: 1e-5
  max_grad_norm: 0.1
training:
  epochs: 3
  optimizer: adam
  cooldown: 0.5
