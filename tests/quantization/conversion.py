"""Convert Hugging Face models to GGUF as llama.cpp's converter does. That script is in no package."""

import json

import gguf
import torch

ARCHITECTURES = {
    "gpt2": "gpt2",
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}


def laid_out(config, values):
    """Rename and rearrange tensors from the model's layout to the file's."""
    architecture = ARCHITECTURES[config.model_type]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors = {}
    for name, value in values.items():
        if architecture == "gpt2" and ".h." in name and value.ndim == 2:
            value = value.T
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            half = config.head_dim // 2  # the halves of each rotary head are interleaved
            value = value.reshape(-1, 2, half, value.shape[1]).transpose(1, 2).reshape(value.shape)
        if ".experts." in name:
            block = f"blk.{name.split('.')[2]}"
            roles = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for role, part in zip(roles, value.chunk(len(roles), 1), strict=True):
                tensors[f"{block}.ffn_{role}_exps.weight"] = part
        else:
            suffixes = (".weight", ".bias")
            without_prefix = name.partition(".")[2]
            tensors[names.get_name(name, suffixes) or names.get_name(without_prefix, suffixes)] = value
    return tensors


def convert(
    model, tokenizer, path, kind="F16", change=lambda tensors: tensors, counts=(), kinds=(), **writing
):
    """Write the file. ``change`` may alter its tensors, ``counts`` its metadata, and ``kinds`` types."""
    config = model.config
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type], **writing)
    _describe(writer, config)
    for key, count in dict(counts).items():
        writer.add_uint32(f"{writer.arch}.{key}", count)
    _add_vocabulary(writer, tokenizer, config)
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    tensors = change(laid_out(config, weights))
    for name, value in tensors.items():
        exact = value.ndim < 2 or name.endswith(("position_embd.weight", "gate_inp.weight"))
        ggml_type = gguf.GGMLQuantizationType["F32" if exact else dict(kinds).get(name, kind)]
        data = gguf.quantize(value.to(torch.float32).contiguous().numpy(), ggml_type)
        writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _add_vocabulary(writer, tokenizer, config):
    """Add the vocabulary of a byte-level BPE tokenizer."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    numbers = range(config.vocab_size)
    types = gguf.TokenType
    words = tokenizer.convert_ids_to_tokens(list(numbers))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if config.model_type == "llama" else "gpt-2")
    writer.add_token_list([word or f"[PAD{number}]" for number, word in enumerate(words)])
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([types.CONTROL if number in special else types.NORMAL for number in numbers])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
