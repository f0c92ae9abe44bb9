# Restores ，。？ in written Chinese: the first training stage for transcripts.yaml.
model: google-bert/bert-base-chinese
output: ../../runs/punctuation/written
data_folder: ../../data
tasks:
  written:
    data: [punctuation/essays.train.txt, punctuation/children.txt, punctuation/people_daily.txt]
    objectives: [punctuation]
train:
  epochs: 1
  evaluate_every: 1000
