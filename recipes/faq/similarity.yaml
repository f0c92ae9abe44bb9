# Question similarity from FAQ clusters. First mine the pairs, in the data directory:
#   dapt data pairs faq/train.jsonl --output faq/pairs.train.jsonl
#   dapt data pairs faq/validation.jsonl --output faq/pairs.validation.jsonl
model: google-bert/bert-base-chinese
output: ../../runs/faq/similarity
data_folder: ../../data
tasks:
  questions:
    data: faq/pairs.train.jsonl
    validation: faq/pairs.validation.jsonl
    objectives: [similarity]
