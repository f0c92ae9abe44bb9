# accelerate launch -m dapt.run recipe.yaml
# dapt index run faq.jsonl --output index
# echo 密码想不起来了 | dapt search index
# faq.jsonl is a model-written, model-labelled sample. Replace it with your own data.
model: google-bert/bert-base-chinese  # Or the model/ directory of a pretraining run.
layers: 4  # Fast on a CPU. Remove this line to use all layers.
output: run
tasks:
  questions:
    data: faq.jsonl  # Any table of question and intent, or of positive pairs.
    objectives: [contrastive]
train:
  epochs: 10  # The sample is tiny. For real data, remove these three lines.
  batch_tokens: 256
