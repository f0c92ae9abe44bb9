# accelerate launch -m dapt.run recipe.yaml
# chat.txt and words.txt are model-written samples. Replace them with your own text.
model: google-bert/bert-base-chinese
layers: 4  # Fast on a CPU. Remove this line to adapt all layers.
output: run
max_length: 64
dictionary: words.txt  # Terms to mask as whole words, one per line.
tasks:
  chat:
    data: chat.txt  # One text per line. CSV, TSV and JSON lines work too.
    objectives: [wwm]
train:
  epochs: 20  # The sample is tiny. For a real corpus, remove these three lines.
  batch_tokens: 512
  learning_rate: 2e-4
