# accelerate launch -m dapt.run recipe.yaml
# dapt predict run/model dialogues.jsonl
# dialogues.jsonl is a model-written, model-labelled sample. Replace it with your own data.
model: google-bert/bert-base-chinese  # Or the model/ directory of a pretraining run.
layers: 4  # Fast on a CPU. Remove this line to use all layers.
output: run
tasks:
  replies:
    data: dialogues.jsonl  # A table of query1, query2, label works too.
    objectives: [match]
train:
  epochs: 6  # The sample is tiny. For real data, remove these three lines.
  batch_tokens: 256
