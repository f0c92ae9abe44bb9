# A short trial of one objective: tasks.trial.objectives=[sop]
model: google-bert/bert-base-chinese
layers: 4
output: ../../runs/real_estate/objectives
data_folder: ../../data
dictionary: real_estate/mined_words.txt
tasks:
  trial:
    data: {queries: real_estate/unlabelled.query.tsv, replies: real_estate/unlabelled.reply.tsv}
    objectives: [wwm]
train:
  steps: 120
  batch_tokens: 1024
  evaluate_every: 120
