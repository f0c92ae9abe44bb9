# From raw guides and reviews to a domain model, a four-layer sentiment classifier and an FAQ index:
# dapt pipeline recipes/game/pipeline.yaml
output: ../../runs/game/pipeline
data_folder: ../../data
stages:
  words:
    command: dapt data new-words game/*.txt --top 3000
  adapt:
    recipe: adapt.yaml
    dictionary: ${words}
    train: {epochs: 2}
  teacher:
    recipe: sentiment.yaml
    model: ${adapt}
    tasks.reviews.blind: true
  student:
    model: ${adapt}
    layers: 4
    max_length: 256
    tasks:
      reviews:
        data: [game/reviews.train.csv, game/reviews.unlabelled.txt]
        objectives:
          - name: distill
            teacher: ${teacher}
    train: {epochs: 2, batch_tokens: 2048}
  faq_encoder:
    recipe: ../faq/encoder.yaml
    model: ${adapt}
    layers: 4
  faq:
    command: dapt index ${faq_encoder} faq/train.jsonl
