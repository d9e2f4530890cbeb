"""Trains ViT-B/16 in float32."""

from jobs.common import DEVICE, Job, on_images


def vit() -> Job:
    from torchvision.models import vit_b_16

    with DEVICE:
        model = vit_b_16()
    return on_images(model, 96, list(model.encoder.layers))
