# Round-robin multi-task schedule: whole word masking, word order and question similarity.
# recipes/faq/similarity.yaml shows how to mine the pairs. Prefer your own game's FAQ.
model: google-bert/bert-base-chinese
output: ../../runs/game/round_robin
data_folder: ../../data
tasks:
  words:
    data: &text [game/guides.txt, game/reviews.unlabelled.txt, game/reviews.train.csv]
    objectives: [wwm]
  order:
    data: *text
    objectives: [word_order]
  questions:
    data: faq/pairs.train.jsonl
    objectives: [similarity]
