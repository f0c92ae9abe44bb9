# A bi-encoder for FAQ search. Then: dapt index runs/faq/encoder data/faq/train.jsonl --output faq_index
model: google-bert/bert-base-chinese
output: ../../runs/faq/encoder
data_folder: ../../data
tasks:
  questions:
    data: faq/train.jsonl
    validation: faq/validation.jsonl
    objectives: [contrastive]
