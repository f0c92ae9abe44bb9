# Question-reply matching, with a prompt. Verbalizer: 直 (direct) or 间 (indirect).
model: google-bert/bert-base-chinese
output: ../../runs/real_estate/match_prompt
data_folder: ../../data
tasks:
  replies:
    data: {queries: real_estate/train.query.tsv, replies: real_estate/train.reply.tsv}
    validation: {queries: real_estate/validation.query.tsv, replies: real_estate/validation.reply.tsv}
    objectives:
      - name: prompt
        template: "[MASK]接回答问题：{a}[SEP]{b}"
        words: {1: 直, 0: 间}
