# A LLaVA: CLIP ViT-L/14 on 336 x 336 images, and the shape of Llama 3.2 1B. Each image takes 576 of the tokens.
defaults: [hf]
name: vlm
model_type: llava
batch: 4
seq: 2048
images: 2
config:
  image_token_index: 128255
  text_config:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 64
    vocab_size: 128256
stand_in:
  batch: 1
  seq: 64
  config:
    image_token_index: 1023
    image_seq_length: 4
    text_config:
      hidden_size: 128
      intermediate_size: 512
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 32
      vocab_size: 1024
    vision_config:
      hidden_size: 64
      intermediate_size: 256
      num_hidden_layers: 3
      num_attention_heads: 2
      image_size: 28
      patch_size: 14
