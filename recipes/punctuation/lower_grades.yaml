# Punctuation correction for young students' writing: dapt punctuate --correct
model: google-bert/bert-base-chinese
output: ../../runs/punctuation/lower_grades
data_folder: ../../data
tasks:
  stories:
    data: punctuation/children.txt
    objectives: [{name: punctuation, marks: seven, other_marks: keep}]
