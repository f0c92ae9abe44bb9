# Round-robin multi-task schedule: three tasks, one per optimizer step.
model: google-bert/bert-base-chinese
output: ../../runs/real_estate/round_robin
data_folder: ../../data
dictionary: real_estate/mined_words.txt
tasks:
  words:
    data: &chat {queries: real_estate/unlabelled.query.tsv, replies: real_estate/unlabelled.reply.tsv}
    rows: single
    objectives: [wwm, rtd]
  pairs:
    data: *chat
    objectives: [wwm, sop]
  dialogues:
    data: *chat
    objectives: [wwm, reply_shuffle]
