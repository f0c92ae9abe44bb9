# Adapt to game guides and reviews, masking each hero's name as one word.
# Other objectives: tasks.text.objectives=[wwm] without entities, or [wwm,rtd].
model: google-bert/bert-base-chinese
output: ../../runs/game/adapt
data_folder: ../../data
tasks:
  text:
    data: [game/guides.txt, game/reviews.unlabelled.txt, game/reviews.train.csv]
    objectives:
      - {name: wwm, entities: game/entities.txt}
