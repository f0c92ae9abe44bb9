# Punctuation and NER share the encoder. A task discriminator makes its features task-invariant.
model: google-bert/bert-base-chinese
output: ../../runs/punctuation/adversarial
data_folder: ../../data
tasks:
  talks:
    data: punctuation/ted_zh.train.tagged
    objectives: [punctuation, adversary]
  names:
    data: ner/train.bio
    validation: ner/validation.bio
    objectives: [{name: ner, tagger: bilstm_crf}, adversary]
schedule_order: random  # or train both tasks in each optimizer step: schedule: [[talks, names]]
train:
  steps: 840
  evaluate_every: 210
  patience: 2  # early stopping on the first task's punctuation F1
