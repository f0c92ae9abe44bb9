# Restores , . ? in English talks, trained on IWSLT XML.
model: google-bert/bert-base-uncased
output: ../../runs/punctuation/english
data_folder: ../../data
tasks:
  talks:
    data: punctuation/ted_en.xml
    objectives: [{name: punctuation, marks: english}]
train:
  epochs: 6
