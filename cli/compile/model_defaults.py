"""What transformers takes for a member that a config leaves out, as a nested config often does.

Other families have as many KV heads as query heads, of the hidden size over that number.
"""

from __future__ import annotations

# By member and value, the families' "model_type".
_FAMILIES: dict[str, dict[int, str]] = {
    "num_attention_heads": {
        8: "gemma2 gemma3_text",
        16: "gemma",
        32: "llama mistral qwen2 qwen3",
        64: "gpt_oss",
    },
    "hidden_size": {4096: "llama mistral qwen2"},
    "num_key_value_heads": {
        1: "deepseek_v4",
        2: "ernie4_5 gemma3n_text glm glm4 glm4v_text internlm3 minicpm5_moe muse_glimmer_text paddleocr_vl_text "
        "qwen3_5_moe_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text starcoder2 zaya",
        4: "diffusion_gemma_text dory ernie4_5_moe ernie4_5_vl_moe_text flint gemma2 gemma3_text gemma4_text "
        "gemma4_unified_text granite_docling_text granite_swa kolibri1 kolibri1_1 lara_mini lfm3 mellum "
        "mimo_v2_flash minimax_m3_vl_text qwen2_5_omni_text qwen3_5_text qwen3_moe qwen3_omni_moe_text "
        "sarvam_moe smollm3 t5_gemma_module t5gemma2_decoder vaultgemma",
        5: "bitnet",
        8: "bamba beam cosmos3_edge_text cwm emu3_text_model ergo evolla exaone falcon_h1 glm4_moe glm4v_moe_text "
        "glm_ocr_text gpt_oss hy_v3 inkling2_loop_text inkling2_text inkling_text iquestcoder jamba laguna lfm2 "
        "lfm2_moe llama4_text minimax minimax_m2 ministral ministral3 mistral mixtral mllama_text_model "
        "molmo2_text molmo3_text nemotron_h param2moe phi4_multimodal phimoe qwen2_5_vl_text qwen2_vl_text "
        "seed_oss solar_open step3p5 voxtral_realtime_text",
        10: "unlimited_ocr_text",
        16: "gemma jetmoe muse_spark_text qwen2_moe qwen3_vl_moe_text zamba",
        20: "helium",
        32: "chameleon dots1 exaone4 exaone_moe qwen2 qwen3 qwen3_vl_text stablelm",
    },
    "head_dim": {
        64: "gpt_oss longt5 mt5 muse_spark_text param2moe pix2struct_text_model reformer sarvam_moe "
        "switch_transformers t5 udop umt5",
        128: "afmoe beam cohere2_moe cosmos3_edge_text cpmant cwm ernie4_5 flint glm glm4 helium hrm_text hy_v3 "
        "inkling2_loop_text inkling2_text inkling_text internlm3 iquestcoder kolibri1 kolibri1_1 laguna "
        "lara_mini lfm3 llama4_text mellum minicpm5_moe minimax_m2 minimax_m3_vl_text ministral3 molmo2_text "
        "molmo3_text muse_glimmer_text nemotron_h paddleocr_vl_text qwen3 qwen3_vl_text seed_oss solar_open "
        "step3p5 zaya",
        192: "mimo_v2_flash",
        256: "diffusion_gemma_text dory gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text "
        "qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text t5_gemma_module "
        "t5gemma2_decoder vaultgemma",
        512: "deepseek_v4",
    },
    "kv_channels": {128: "jetmoe"},
    "v_head_dim": {128: "mimo_v2_flash"},
    "kv_lora_rank": {
        128: "axk2",
        256: "minicpm3 mistral4",
        512: "axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 dots3_note_text glm4_moe_lite glm5_next_text "
        "glm_moe_dsa hy_v4 hy_v4_vl_text kimi_linear longcat_flash mistral_large4_text sarvam_mla youtu",
    },
    "multi_query": {True: "falcon gpt_bigcode"},
    "multi_query_attention": {False: "chatglm"},
    "global_head_dim": {512: "diffusion_gemma_text gemma4_text gemma4_unified_text"},
    "attention_k_eq_v": {False: "gemma4_text gemma4_unified_text"},
    "swa_num_attention_heads": {
        24: "inkling2_loop_text",
        48: "inkling2_text",
        64: "dots3_note_text inkling_text",
    },
    "swa_num_key_value_heads": {
        8: "inkling2_loop_text inkling2_text",
        16: "inkling_text",
    },
    "swa_head_dim": {128: "inkling2_loop_text inkling2_text inkling_text"},
    "swa_kv_lora_rank": {1024: "dots3_note_text"},
    "swa_qk_nope_head_dim": {192: "dots3_note_text"},
    "num_experts_per_tok": {2: "jetmoe"},
}


def defaults_of(family: str) -> dict[str, int]:
    return {key: value for key in _FAMILIES for value, names in _FAMILIES[key].items() if family in names.split()}
