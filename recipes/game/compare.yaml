# Compares objectives on review sentiment: dapt compare recipes/game/compare.yaml
# The round-robin variant needs the pairs that recipes/faq/similarity.yaml describes.
output: ../../runs/game/compare
data_folder: ../../data
base:
  model: google-bert/bert-base-chinese
  layers: 4
  tasks:
    text:
      data: &text [game/guides.txt, game/reviews.unlabelled.txt, game/reviews.train.csv]
      objectives: [&wwm {name: wwm, entities: game/entities.txt}]
  train: {epochs: 1, batch_tokens: 2048, learning_rate: 2e-4}
variants:
  mlm:
    tasks: {text: {data: *text, objectives: [mlm]}}
  wwm with entities: {}
  rtd:
    tasks: {text: {data: *text, objectives: [*wwm, rtd]}}
  round robin:
    tasks:
      words: {data: *text, objectives: [*wwm]}
      order: {data: *text, objectives: [word_order]}
      questions: {data: faq/pairs.train.jsonl, objectives: [similarity]}
downstream:
  sentiment: sentiment.yaml
  news: ../news/classify.yaml
probes: news
seeds: [0, 1, 2]
