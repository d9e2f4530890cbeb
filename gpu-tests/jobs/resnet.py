"""Trains ResNet-50 in float32."""

from jobs.common import DEVICE, Job, on_images


def resnet(batch: int = 128) -> Job:
    from torchvision.models import resnet50

    with DEVICE:
        model = resnet50()
    return on_images(model, batch, [*model.layer1, *model.layer2, *model.layer3, *model.layer4])
