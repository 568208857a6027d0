# VEME's Table 4, w/o fine-tuning: the backbone keeps its weights, and only VEME's modules train.
model:
  init_args:
    lora: null
    freeze_backbone: true
