# Paraphrase identification on medical questions, with a sentence-pair classifier.
model: google-bert/bert-base-chinese
output: ../../runs/medical/match_pair
data_folder: ../../data
tasks:
  questions:
    data: medical_pairs/train.csv
    validation: medical_pairs/validation.csv
    objectives: [match]
