# From raw chat to a domain model and a four-layer matcher: dapt pipeline recipes/real_estate/pipeline.yaml
# The validation files select nothing, so `dapt evaluate` on them gives an unbiased score.
output: ../../runs/real_estate/pipeline
data_folder: ../../data
stages:
  words:
    command: dapt data new-words real_estate/unlabelled.query.tsv --top 3000
  adapt:
    recipe: adapt.yaml
    dictionary: ${words}
    train: {epochs: 2}
  teacher:
    recipe: match_dialogue.yaml
    model: ${adapt}
    tasks.replies.blind: true
  student:
    model: ${adapt}
    layers: 4
    tasks:
      replies:
        data:
          - {queries: real_estate/train.query.tsv, replies: real_estate/train.reply.tsv}
          - {queries: real_estate/unlabelled.query.tsv, replies: real_estate/unlabelled.reply.tsv}
        objectives:
          - name: distill
            teacher: ${teacher}
    train: {epochs: 2}
