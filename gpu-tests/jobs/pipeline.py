"""Makes an image with three models in turn: a text encoder, a denoiser and a decoder."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from jobs.common import DEVICE, Job, random_tokens, scaled
from jobs.models import llama_model

WIDTH, HEAD_WIDTH, CHANNELS = 1536, 64, 128
SIDE = scaled(32)  # Of the latent image.
ROUNDS = 6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.after_attention = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.before_attention(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        mixed = scaled_dot_product_attention(*heads.chunk(3, dim=1))
        x = x + self.after_attention(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Denoiser(nn.Module):
    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.from_text = nn.Linear(text_width, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(scaled(24))))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, latent: Tensor, text: Tensor) -> Tensor:
        joint = self.blocks(torch.cat([latent, self.from_text(text)], 1))
        return self.norm(joint[:, : latent.shape[1]])


def image_decoder() -> nn.Module:
    layers = nn.Sequential(nn.Conv2d(WIDTH, CHANNELS, 1))
    for _ in range(4):
        layers.append(nn.Upsample(scale_factor=2))
        layers.append(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1))
        layers.extend([nn.GroupNorm(32, CHANNELS), nn.SiLU()])
    return layers.append(nn.Conv2d(CHANNELS, 3, 3, padding=1))


class Pipeline(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        encoder = llama_model().model
        # accelerate offloads the last modules first, and the encoder's cost least: they run once.
        self.denoiser = Denoiser(encoder.config.hidden_size)
        self.decoder = image_decoder()
        self.encoder = encoder

    def stages(self) -> list[nn.Module]:
        return [self.encoder, self.denoiser, self.decoder]

    @torch.no_grad()
    def forward(self, prompts: Tensor) -> Tensor:
        text = self.encoder(prompts, use_cache=False).last_hidden_state
        latent = torch.randn(len(text), SIDE * SIDE, WIDTH, device=DEVICE, dtype=text.dtype)
        for _ in range(ROUNDS):
            latent = latent - self.denoiser(latent, text) / ROUNDS
        return self.decoder(latent.transpose(1, 2).unflatten(2, (SIDE, SIDE))).float()


def pipeline() -> Job:
    with DEVICE:
        model = Pipeline().eval()
    model.denoiser.bfloat16()
    model.decoder.bfloat16()
    prompts = random_tokens(model.encoder, 2, 128)
    blocks = [*model.denoiser.blocks, *model.encoder.layers]
    return Job(model, lambda _: model(prompts), None, blocks)
