# From written text and talks to a model for transcripts, and its four-layer student:
# dapt pipeline recipes/punctuation/pipeline.yaml
output: ../../runs/punctuation/pipeline
data_folder: ../../data
stages:
  written:
    recipe: written.yaml
    tasks.written.data: [punctuation/exam.txt.gz, punctuation/essays.train.txt]
  talks:
    recipe: transcripts.yaml
    model: ${written}
    train: {epochs: 2}
  student:
    model: ${talks}
    layers: 4
    tasks:
      talks:
        data: [punctuation/ted_zh.train.tagged, punctuation/exam.txt.gz]
        objectives:
          - name: distill
            teacher: ${talks}
    train: {epochs: 1}
