# Compares objectives on dialogue matching: dapt compare recipes/real_estate/compare.yaml
output: ../../runs/real_estate/compare
data_folder: ../../data
base:
  model: google-bert/bert-base-chinese
  layers: 4
  dictionary: real_estate/mined_words.txt
  tasks:
    chat:
      data: &chat
        - {queries: real_estate/unlabelled.query.tsv, replies: real_estate/unlabelled.reply.tsv}
        - {queries: real_estate/train.query.tsv, replies: real_estate/train.reply.tsv}
      objectives: [wwm]
  train: {epochs: 2, batch_tokens: 2048, learning_rate: 2e-4}
variants:
  mlm:
    tasks: {chat: {data: *chat, objectives: [mlm]}}
  wwm: {}
  wwm + reply_shuffle:
    tasks: {chat: {data: *chat, objectives: [wwm, reply_shuffle]}}
  rtd:
    tasks: {chat: {data: *chat, objectives: [wwm, rtd]}}
  round robin:
    tasks:
      words: {data: *chat, objectives: [wwm]}
      pairs: {data: *chat, objectives: [wwm, sop]}
      dialogues: {data: *chat, objectives: [wwm, reply_shuffle]}
downstream:
  matching: match_dialogue.yaml
seeds: [0, 1, 2]
