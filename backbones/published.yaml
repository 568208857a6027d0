# The sizes of published models, by hub name, so that a run is planned and benchmarked with no download.
# Only what decides shapes is here. Any other model is planned from its own config.json.
Qwen/Qwen3-VL-4B-Instruct:
  model_type: qwen3_vl
  text_config: &qwen3
    hidden_size: 2560
    intermediate_size: 9728
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 151936
    rope_parameters: {rope_type: default, rope_theta: 5.0e+6, mrope_section: [24, 20, 20], mrope_interleaved: true}
  vision_config:
    {hidden_size: 1024, intermediate_size: 4096, depth: 24, num_heads: 16, out_hidden_size: 2560, patch_size: 16,
     deepstack_visual_indexes: [5, 11, 17]}
  tie_word_embeddings: true

Qwen/Qwen3-VL-8B-Instruct:
  model_type: qwen3_vl
  text_config: {<<: *qwen3, hidden_size: 4096, intermediate_size: 12288}
  vision_config:
    {hidden_size: 1152, intermediate_size: 4304, depth: 27, num_heads: 16, out_hidden_size: 4096, patch_size: 16,
     deepstack_visual_indexes: [8, 16, 24]}
  tie_word_embeddings: false

Qwen/Qwen2.5-VL-3B-Instruct:
  model_type: qwen2_5_vl
  text_config:
    hidden_size: 2048
    intermediate_size: 11008
    num_hidden_layers: 36
    num_attention_heads: 16
    num_key_value_heads: 2
    vocab_size: 151936
    rope_parameters: &rope {rope_type: default, rope_theta: 1.0e+6, mrope_section: [16, 24, 24]}
  vision_config: &tower
    {hidden_size: 1280, intermediate_size: 3420, depth: 32, num_heads: 16, out_hidden_size: 2048, patch_size: 14,
     fullatt_block_indexes: [7, 15, 23, 31]}
  tie_word_embeddings: true

Qwen/Qwen2.5-VL-7B-Instruct:
  model_type: qwen2_5_vl
  text_config:
    <<: &qwen2
      hidden_size: 3584
      intermediate_size: 18944
      num_hidden_layers: 28
      num_attention_heads: 28
      num_key_value_heads: 4
      vocab_size: 152064
    rope_parameters: *rope
  vision_config: {<<: *tower, out_hidden_size: 3584}
  tie_word_embeddings: false

lmms-lab/LLaVA-Video-7B-Qwen2:
  model_type: llava_onevision
  text_config: {<<: *qwen2, model_type: qwen2}
  vision_config:
    {model_type: siglip_vision_model, hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 26,
     num_attention_heads: 16, image_size: 384, patch_size: 14, vision_use_head: false}
  vision_feature_layer: -1
  vision_feature_select_strategy: full
  tie_word_embeddings: false

HuggingFaceTB/SmolVLM-256M-Instruct:
  model_type: idefics3
  text_config:
    model_type: llama
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    vocab_size: 49280
  vision_config:
    {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 12, num_attention_heads: 12, image_size: 512,
     patch_size: 16}
  scale_factor: 4
  pad_token_id: null
  tie_word_embeddings: false
