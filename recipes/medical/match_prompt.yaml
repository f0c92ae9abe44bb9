# Paraphrase identification on medical questions, with a prompt. Verbalizer: 相同 or 不同.
model: google-bert/bert-base-chinese
output: ../../runs/medical/match_prompt
data_folder: ../../data
tasks:
  questions:
    data: medical_pairs/train.csv
    validation: medical_pairs/validation.csv
    objectives:
      - name: prompt
        template: "两句话意思[MASK]同：{a}，{b}"
        words: {1: 相, 0: 不}
