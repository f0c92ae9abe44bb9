# General headlines in 15 classes: a probe for catastrophic forgetting after adaptation.
model: google-bert/bert-base-chinese
output: ../../runs/news/classify
data_folder: ../../data
tasks:
  headlines:
    data: news/train.jsonl
    validation: news/validation.jsonl
    objectives: [classify]
train:
  batch_tokens: 512
