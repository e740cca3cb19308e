"""Every mask and score function of the attn-gym package, for a length of 256, 1024 or 4096."""

import math
from collections.abc import Callable
from typing import Any

import torch
from attn_gym import masks, mods
from attn_gym.masks import batchify, block_diffusion, document_mask, natten, svg, vsa
from attn_gym.mods import activation, graphormer, latent_attention

Makers = dict[str, Callable[[], Any]]


def list_masks(batch: int, heads: int, n: int, device: str) -> Makers:
    side, causal = math.isqrt(n), masks.causal_mask

    def tensor(values: Any) -> Any:
        return torch.as_tensor(values, device=device)

    def offsets() -> Any:
        return tensor([0, n // 11, n // 3, n // 2 + 5, n - n // 7, n])

    def tiles() -> Any:
        return torch.rand(batch, heads, 16, 16, device=device).argsort(-1)[..., :4].contiguous()

    def tree() -> Any:
        nodes = masks.build_tree_ancestor_matrix([-1, *[i // 2 for i in range(n - 1)]], device)
        return masks.generate_jetspec_tree_causal_mask_mod(n // 8, nodes)

    images = [[n // 4 * i, n // 4 * (i + 2)] for i in range(4)]
    frames = {"prompt_length": n // 16, "num_frames": 15, "token_per_frame": n // 16}
    return {
        "causal": lambda: causal,
        "sliding window": lambda: masks.generate_sliding_window(n // 8),
        "dilated window": lambda: masks.generate_dilated_sliding_window(n // 8, 3),
        "global window": lambda: masks.generate_global_sliding_window(
            n // 8, torch.arange(n, device=device) < 5
        ),
        "prefix LM": lambda: masks.generate_prefix_lm_mask(n // 4),
        "batchify": lambda: batchify.batchify_mask_mod(causal, n // 4),
        "block diffusion": lambda: block_diffusion.generate_block_diffusion_mask(n // 2, 16),
        "documents": lambda: masks.generate_doc_mask_mod(causal, offsets()),
        "packed causal": lambda: document_mask.generate_packed_causal_doc_mask_mod(offsets()),
        "shared prefix": lambda: masks.generate_shared_prefix_mask_mod(
            offsets(), tensor([0, 0, 0, 3, 3])
        ),
        "Flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(tensor(images), n // 4),
        "JetSpec tree": tree,
        "JetSpec training": lambda: masks.generate_jetspec_training_mask_mod(n // 4, 16),
        "NATTEN": lambda: natten.generate_natten(side, side, 13, 13),
        "NATTEN, tiled": lambda: natten.generate_tiled_natten(side, side, 13, 13, 8, 8),
        "NATTEN, Morton": lambda: natten.generate_morton_natten(side, side, 13, 13),
        "STA 2-D": lambda: masks.generate_sta_mask_mod_2d(
            (side, side), (side // 2,) * 2, (side // 4,) * 2
        ),
        "STA 3-D": lambda: masks.generate_sta_mask_mod_3d(
            (4, side // 2, side // 2), (3, side // 4, side // 4), (1, side // 4, side // 4)
        ),
        "SVG spatial": lambda: svg.generate_spatial_head_mask_mod(**frames, round_width=16),
        "SVG temporal": lambda: svg.generate_temporal_head_mask_mod(**frames),
        "VSA": lambda: vsa.generate_vsa_mask_mod(tiles(), n // 16),
        "VSA padding": lambda: vsa.generate_vsa_padding_mask_mod(
            torch.randint(n // 32, n // 16, (16,), device=device), n // 16
        ),
    }


def list_scores(batch: int, heads: int, n: int, device: str) -> Makers:
    def real(*shape: int) -> Any:
        return torch.randn(shape, device=device)

    def whole(stop: int, *shape: int) -> Any:
        return torch.randint(stop, (batch, n, n, *shape), device=device, dtype=torch.int32)

    return {
        "ALiBi": lambda: mods.generate_alibi_bias(heads),
        "soft cap": lambda: mods.generate_tanh_softcap(30),
        "soft cap, approximate": lambda: mods.generate_tanh_softcap(30, approx=True),
        "activation": activation.generate_activation_score_mod,
        "sandwich": lambda: mods.generate_sandwich_bias(heads, n, device=device),
        "Graphormer spatial": lambda: graphormer.generate_graphormer_spatial_bias(
            real(heads, 8), whole(8)
        ),
        "Graphormer edges": lambda: graphormer.generate_graphormer_edge_bias(
            real(heads, 2, 4), whole(4, 2), whole(3)
        ),
        "latent rotary": lambda: latent_attention.generate_mla_rope_score_mod(
            real(batch, heads, n, 32).half(), real(batch, 1, n, 32).half(), heads, 0.1
        ),
    }
