# Restores ，。？ in Chinese speech transcripts. Run written.yaml first, or override model=.
model: ../../runs/punctuation/written/model
output: ../../runs/punctuation/transcripts
data_folder: ../../data
tasks:
  talks:
    data: punctuation/ted_zh.train.tagged
    objectives: [punctuation]
train:
  keep: last  # The validation split has too few question marks for checkpoint selection.
