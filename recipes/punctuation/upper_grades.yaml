# Punctuation correction for secondary-school essays: dapt punctuate --correct
model: google-bert/bert-base-chinese
output: ../../runs/punctuation/upper_grades
data_folder: ../../data
tasks:
  essays:
    data: [punctuation/essays.train.txt, punctuation/people_daily.txt]
    objectives: [{name: punctuation, marks: seven, other_marks: keep}]
train:
  epochs: 2
