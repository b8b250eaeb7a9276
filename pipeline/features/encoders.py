"""Pretrained networks, each turning a batch of media into a vector apiece."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.features import media

_LETTERS_PER_TOKEN = 20
MOST_TOKENS = 8192
_TOKENS_PER_BATCH = 8192


class Encoder(ABC):
    batch_size = 16

    def __init__(self, model: Any, prepare: Any) -> None:
        self.model, self.prepare = model, prepare

    @abstractmethod
    def load(self, source: Any) -> Any:
        """Decode one item's text or file. Whatever this raises makes a gap of that item alone."""

    @abstractmethod
    def encode(self, batch: list[Any]) -> Tensor: ...

    @abstractmethod
    def example(self) -> Any:
        """Something to try the model on."""

    @torch.inference_mode()
    def vectors(self, batch: list[Any]) -> NDArray[np.float32]:
        return self.encode(batch).cpu().numpy()


class TextEncoder(Encoder):
    """A model of sentence-transformers, with its own pooling, prompt and length. It gives any other the mean."""

    batch_size = 32

    def load(self, source: str | Path) -> str:
        return (media.load_text(source) if isinstance(source, Path) else source)[: _LETTERS_PER_TOKEN * MOST_TOKENS]

    def encode(self, batch: list[str]) -> Tensor:
        prompt = next((name for name in ("document", "passage", "corpus") if self.model.prompts.get(name)), None)
        size = max(1, _TOKENS_PER_BATCH // self.model.max_seq_length)
        return self.model.encode(
            batch, prompt_name=prompt, batch_size=size, convert_to_tensor=True, show_progress_bar=False
        )

    def example(self) -> str:
        return "An item"


class TextTower(TextEncoder):
    """The text side of a model such as CLIP, through its projection."""

    def encode(self, batch: list[str]) -> Tensor:
        config = self.model.config.get_text_config()
        # SigLIP pools the last place, so it was trained, and must be used, with every text padded to the full length.
        length = min(config.max_position_embeddings, self.prepare.model_max_length)
        tokens = self.prepare(batch, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.model.device)).pooler_output


class ImageEncoder(Encoder):
    """What the model's own head would be given: its projection, its pooled output or its class token."""

    def load(self, source: Path) -> Any:
        return media.load_image(source)

    def encode(self, batch: list[Any]) -> Tensor:
        inputs = self.prepare(images=batch, return_tensors="pt").to(self.model.device)
        output = getattr(self.model, "get_image_features", self.model)(**inputs)
        # ViT's pooler is a dense layer that its classifier does not use, and that most checkpoints leave untrained.
        is_dense = hasattr(getattr(self.model, "pooler", None), "dense")
        if getattr(output, "pooler_output", None) is not None and not is_dense:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.dim() == 4:
            return hidden.mean((2, 3))
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    def example(self) -> Any:
        return Image.new("RGB", (64, 64), "red")


class VideoEncoder(ImageEncoder):
    """The mean of some frames' vectors."""

    batch_size = 4

    def load(self, source: Path) -> list[Image.Image]:
        return media.load_frames(source)

    def encode(self, batch: list[list[Image.Image]]) -> Tensor:
        frames = normalize(super().encode([frame for video in batch for frame in video]))
        return torch.stack([video.mean(0) for video in frames.split([len(video) for video in batch])])

    def example(self) -> list[Image.Image]:
        return [super().example()]


class AudioEncoder(Encoder):
    """The model's projection or pooled output, or else the mean of the last layer while the clip lasts."""

    batch_size = 4

    def load(self, source: Path) -> NDArray[np.float32]:
        return media.load_sound(source, self.prepare.sampling_rate)

    def encode(self, batch: list[NDArray[np.float32]]) -> Tensor:
        window = getattr(self.prepare, "n_samples", None)
        if window is None:
            # Padding would change what such a network makes of a clip, so each goes alone.
            outputs = (self._output([clip]) for clip in batch)
            pooled = [out.pooler_output if "pooler_output" in out else out.last_hidden_state.mean(1) for out in outputs]
            return torch.cat(pooled)
        hidden = self._output(batch).last_hidden_state
        steps = [max(1, round(hidden.shape[1] * len(clip) / window)) for clip in batch]
        return torch.stack([clip[:count].mean(0) for clip, count in zip(hidden, steps, strict=True)])

    def example(self) -> NDArray[np.float32]:
        return np.sin(np.arange(self.prepare.sampling_rate, dtype=np.float32))

    def _output(self, clips: list[NDArray[np.float32]]) -> Any:
        inputs = self.prepare(clips, sampling_rate=self.prepare.sampling_rate, return_tensors="pt")
        return getattr(self.model, "get_audio_features", self.model)(**inputs.to(self.model.device))
