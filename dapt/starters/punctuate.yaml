# accelerate launch -m dapt.run recipe.yaml
# echo 房子还在卖吗我想明天去看看 | dapt punctuate run/model
# chat.txt is a model-written sample. Replace it with your own punctuated text.
model: google-bert/bert-base-chinese  # Or the model/ directory of a pretraining run.
layers: 4  # Fast on a CPU. Remove this line to use all layers.
output: run
max_length: 64
tasks:
  text:
    data: chat.txt
    objectives: [punctuation]
train:
  epochs: 12  # The sample is tiny. For real text, remove these three lines.
  batch_tokens: 256
