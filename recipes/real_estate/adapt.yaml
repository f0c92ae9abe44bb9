# Adapt to real-estate chat: whole word masking, in the input layout of dialogue matching.
# Add a sentence-order loss with tasks.chat.objectives=[wwm,reply_shuffle], or on pairs with [wwm,sop].
# For NEZHA, set model= to its directory. Then: match_dialogue.yaml model=runs/real_estate/adapt/model
model: google-bert/bert-base-chinese
output: ../../runs/real_estate/adapt
data_folder: ../../data
dictionary: real_estate/mined_words.txt
tasks:
  chat:
    data:
      - {queries: real_estate/unlabelled.query.tsv, replies: real_estate/unlabelled.reply.tsv}
      - {queries: real_estate/train.query.tsv, replies: real_estate/train.reply.tsv}
    objectives: [wwm]
