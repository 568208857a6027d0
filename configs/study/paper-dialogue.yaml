extends: [common/paper.yaml, common/dialogue.yaml]
