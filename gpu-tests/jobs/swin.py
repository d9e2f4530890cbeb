"""Trains Swin-S in mixed precision. Its Python takes about as long as its kernels."""

from dataclasses import replace

from jobs.common import DEVICE, Job, on_images


def swin() -> Job:
    from torchvision.models import swin_transformer

    with DEVICE:
        model = swin_transformer.swin_s()
    kind = swin_transformer.SwinTransformerBlock
    blocks = [module for module in model.modules() if isinstance(module, kind)]
    return replace(on_images(model, 64, blocks), mixed_precision=True)
