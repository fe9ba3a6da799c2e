"""Shrinks any configuration of transformers to a toy's, by the names of its fields."""

import re

VOCABULARY, WIDTH, HEADS, LAYERS, EXPERTS, IMAGE = 96, 32, 2, 2, 4, 64
_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?"

# The first pattern that matches a field's whole name gives its new value, if the field holds an integer above 1.
_INTEGERS = {
    r".*vocab_size.*": VOCABULARY,
    r"mamba_d_head|mamba_headdim": WIDTH,  # Mamba doubles the width.
    r"(.*_)?heads?(_kv)?": HEADS,
    r"rotary_dim": WIDTH // HEADS // 2,
    r"qk_head_dim": 2 * WIDTH // HEADS,  # This is the sum of a rotary part and another.
    r".*head_(dim|size)|d_kv|d_head|kv_channels|dim_head": WIDTH // HEADS,
    r".*(intermediate|ffn|ffn_hidden|mlp|ff|feed_forward)_(size|dim).*|d_ff|dff|n_inner|d_inner|hidden_dim": 2 * WIDTH,
    r".*hidden_size.*|d_model|n_embd|dim|d_embed|emb_dim|.*embed(ding)?_(dim|size)|word_embed_proj_dim": WIDTH,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*_lora_rank|.*state_size|.*d_state|(mamba_)?chunk_size": 16,
    _DEPTH: LAYERS,
    # Each token goes to all experts. Otherwise rounding would send some tokens to other ones.
    r"(moe_)?(num|n)_(local_|routed_)?experts|num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": EXPERTS,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"attn_layer_period": LAYERS,
    r"attn_layer_offset": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx": 64,
    r"image_size": IMAGE,
    r"window_size": 2,
    r"intra_bottleneck_size": WIDTH,
    r"num_conv_pos_embeddings": 16,
    r"num_conv_pos_embedding_groups": 2,
}
_NEEDED = r"vocab_size|head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok"  # even if None
_RANDOM = r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|drop_connect|jitter_noise|mask_time_prob).*"


def _shrunk_list(name, values, depth):
    if name in ("depths", "num_block_repeats") and all(type(one) is int for one in values):
        return [min(one, 2 if place == 0 else 1) for place, one in enumerate(values)]
    if name in ("hidden_sizes", "embed_dims", "conv_dim") and all(type(one) is int for one in values):
        return [WIDTH if name == "conv_dim" else WIDTH * min(2**place, 8) for place in range(len(values))]
    if name in ("num_heads", "num_attention_heads"):
        return [HEADS] * len(values)
    if len(values) == depth and depth > LAYERS:  # There is an entry for each layer. The toy keeps two that differ.
        return [values[0], next((one for one in values if one != values[0]), values[0])]
    return values


def _shrunk(name, value, depth):
    if re.fullmatch(r".*token_(id|index)|pad_index", name):
        is_inside = value is None or (type(value) is int and value < VOCABULARY)
        return value if is_inside else 0 if "pad" in name else VOCABULARY - 1
    if isinstance(value, list | tuple):
        return type(value)(_shrunk_list(name, value, depth))
    if type(value) in (int, float) and re.fullmatch(_RANDOM, name):
        return type(value)(0)
    if type(value) is float and name in ("initializer_range", "init_std"):
        return 0.1  # The default suits wide layers. In a toy it would leave attention almost without a gradient.
    if (type(value) is int and value > 1) or (value is None and re.fullmatch(_NEEDED, name)):
        return next((new for pattern, new in _INTEGERS.items() if re.fullmatch(pattern, name)), value)
    return value


def _changes(config):
    fields = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    depth = next((value for name, value in fields.items() if re.fullmatch(_DEPTH, name) and type(value) is int), 0)
    if "depths" in fields:  # Such a model is built of stages, and computes its other sizes from theirs.
        fields = {name: value for name, value in fields.items() if not re.fullmatch(f"{_DEPTH}|hidden_size", name)}
        depth = 0
    changes = {}
    for name, value in fields.items():
        if hasattr(value, "sub_configs"):
            changes[name] = _changes(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif (new := _shrunk(name, value, depth)) != value:
            changes[name] = new
    return changes


def toy_config(kind):
    """Return the default configuration of this class, made small and free of randomness."""
    config = kind(**_changes(kind()))
    if config.model_type.startswith("llama4"):  # It sends a token to one expert, but unlike others it can take more.
        config.get_text_config().num_experts_per_tok = EXPERTS
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return config
