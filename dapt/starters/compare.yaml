# dapt compare compare.yaml
# The samples are model-written, and far too small for a significant difference.
output: comparison
base: recipe.yaml
variants:
  wwm: {}
  rtd:
    tasks:
      chat: {data: chat.txt, objectives: [wwm, rtd]}
downstream:
  match: match.yaml
seeds: [0, 1, 2]
