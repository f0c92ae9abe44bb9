# Binary sentiment classification of reviews. To use the output of adapt.yaml, set model= to it.
model: google-bert/bert-base-chinese
output: ../../runs/game/sentiment
data_folder: ../../data
max_length: 256
tasks:
  reviews:
    data: game/reviews.train.csv
    validation: game/reviews.validation.csv
    objectives: [classify]
train:
  batch_tokens: 2048
