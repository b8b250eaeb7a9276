"""Pretrained networks from transformers, each turning a batch of media into a vector apiece."""

from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.config.errors import InputError
from pipeline.features import media

MOST_TOKENS = 256


class Encoder(ABC):
    batch_size = 16

    def __init__(self, model: Any, prepare: Any) -> None:
        self.model, self.prepare = model, prepare

    @abstractmethod
    def load(self, source: Any) -> Any:
        """Decode one item's text or file. Whatever this raises makes a gap of that item alone."""

    @abstractmethod
    def encode(self, batch: list[Any]) -> Tensor: ...


class TextEncoder(Encoder):
    """The mean of the last layer over the tokens."""

    batch_size = 32

    def load(self, source: str | Path) -> str:
        return (media.load_text(source) if isinstance(source, Path) else source)[: 20 * MOST_TOKENS]

    def encode(self, batch: list[str]) -> Tensor:
        length = min(MOST_TOKENS, self.prepare.model_max_length)
        tokens = self.prepare(batch, padding=True, truncation=True, max_length=length, return_tensors="pt").to(
            self.model.device
        )
        real = tokens["attention_mask"][..., None]
        return (self.model(**tokens).last_hidden_state * real).sum(1) / real.sum(1)


class ImageEncoder(Encoder):
    """The class token of a transformer, or the pooled last layer of a convolutional network."""

    def load(self, source: Path) -> Any:
        return media.load_image(source)

    def encode(self, batch: list[Any]) -> Tensor:
        pixels = self.prepare(images=batch, return_tensors="pt")["pixel_values"].to(self.model.device)
        hidden = getattr(self.model, "vision_model", self.model)(pixel_values=pixels).last_hidden_state
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden[:, 0]


class VideoEncoder(ImageEncoder):
    """The mean of the keyframes' vectors."""

    batch_size = 4

    def load(self, source: Path) -> list[Image.Image]:
        return media.load_keyframes(source)

    def encode(self, batch: list[list[Image.Image]]) -> Tensor:
        frames = normalize(super().encode([frame for video in batch for frame in video]))
        return torch.stack([video.mean(0) for video in frames.split([len(video) for video in batch])])


class AudioEncoder(Encoder):
    """The mean of the last layer over the time that the clip lasts."""

    batch_size = 4

    def load(self, source: Path) -> NDArray[np.float32]:
        return media.load_sound(source, self.prepare.sampling_rate)

    def encode(self, batch: list[NDArray[np.float32]]) -> Tensor:
        window = getattr(self.prepare, "n_samples", None)
        if window is None:
            # Padding would change what such a network makes of a clip, so each goes alone.
            return torch.cat([self._hidden([clip]).mean(1) for clip in batch])
        hidden = self._hidden(batch)
        steps = [max(1, round(hidden.shape[1] * len(clip) / window)) for clip in batch]
        return torch.stack([clip[:count].mean(0) for clip, count in zip(hidden, steps, strict=True)])

    def _hidden(self, clips: list[NDArray[np.float32]]) -> Tensor:
        inputs = self.prepare(clips, sampling_rate=self.prepare.sampling_rate, return_tensors="pt").to(
            self.model.device
        )
        return self.model(**inputs).last_hidden_state


@lru_cache(maxsize=1)
def load_encoder(kind: str, name: str, device: str) -> Encoder:
    """`name` is a folder or a name on the hub. Only safetensors weights are read, and no code that comes with them."""
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    encoder, preparer = {
        "text": (TextEncoder, transformers.AutoTokenizer),
        "image": (ImageEncoder, AutoImageProcessor),
        "video": (VideoEncoder, AutoImageProcessor),
        "audio": (AudioEncoder, transformers.AutoFeatureExtractor),
    }[kind]
    try:
        prepare = preparer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load '{name}' as an encoder of {kind}: {str(error).strip().splitlines()[0]} "
            "Set `encoder` to a model on huggingface.co, or to a folder that holds one."
        ) from None
    return encoder((model.get_encoder() if model.config.is_encoder_decoder else model).to(device).eval(), prepare)
