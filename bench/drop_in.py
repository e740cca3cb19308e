"""Models of diffusers and timm, with no edit of their code, before and after attn.register_torch.

Their weights are random, since the time does not depend on them.
"""

import contextlib
import functools
from collections.abc import Iterator

import attn
import torch

from .race import Entries, Problem, Runner


def make_pipeline(device: str, side: int, layers: int) -> Runner:
    """Two steps of DiT-XL/2 on a latent image of this side, and its decoder."""
    import diffusers

    with torch.device(device):
        transformer = diffusers.DiTTransformer2DModel(
            out_channels=8, sample_size=side, num_layers=layers
        )
    vae = diffusers.AutoencoderKL(block_out_channels=(256,))
    pipeline = diffusers.DiTPipeline(transformer.eval(), vae.eval(), diffusers.DDIMScheduler())
    pipeline.to(device, torch.bfloat16).set_progress_bar_config(disable=True)

    def run() -> torch.Tensor:
        seeded = torch.Generator().manual_seed(0)
        images = pipeline([1, 2], num_inference_steps=2, generator=seeded, output_type="np").images
        return torch.from_numpy(images).bfloat16()

    return run


def make_classifier(device: str, side: int, batch: int, name: str) -> Runner:
    import timm

    with torch.device(device):
        model = timm.create_model(name, img_size=side).to(torch.bfloat16).eval()
    images = torch.randn(batch, 3, side, side).to(device, torch.bfloat16)
    return functools.partial(model.requires_grad_(False), images)


@contextlib.contextmanager
def _registered() -> Iterator[None]:
    with attn.register_torch() as registration:
        yield
    if {*registration.calls} != {"attn"}:
        raise SystemExit(f"not all calls reached attn: {registration}")


def drop_in() -> Iterator[Problem]:
    torch.manual_seed(0)
    vit = "vit_large_patch16_224"
    for name, tokens, make in [
        ("DiT-XL/2, 4096 tokens", 8 * 4096, functools.partial(make_pipeline, "cuda", 128, 28)),
        (
            "ViT-L/16, 197 tokens",
            256 * 197,
            functools.partial(make_classifier, "cuda", 224, 256, vit),
        ),
        (
            "ViT-L/16, 4097 tokens",
            8 * 4097,
            functools.partial(make_classifier, "cuda", 1024, 8, vit),
        ),
    ]:
        run = make()
        runners = {"attn": _registered()(run), "PyTorch": run}
        entries: Entries = {each: functools.partial(runners.__getitem__, each) for each in runners}
        yield Problem(name, tokens, entries, unit="tokens/s", host_rounds=15)
