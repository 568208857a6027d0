extends: [common/houses.yaml, common/dialogue.yaml]
# The CPU overlay pools the history already, which would leave that row nothing to differ from.
train: {model.dialogue.history_pooling: 1}
variants:
  pooled-history:
    train: {model.dialogue.history_pooling: 2}
