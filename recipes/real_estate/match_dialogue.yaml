# Question-reply matching, with the whole dialogue in one sequence.
model: google-bert/bert-base-chinese
output: ../../runs/real_estate/match_dialogue
data_folder: ../../data
tasks:
  replies:
    data: {queries: real_estate/train.query.tsv, replies: real_estate/train.reply.tsv}
    validation: {queries: real_estate/validation.query.tsv, replies: real_estate/validation.reply.tsv}
    rows: dialogue
    objectives: [match]
