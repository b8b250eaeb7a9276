"""Pretrained networks, each of which turns a batch of media into one vector apiece."""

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

MAX_TOKENS = 8192
# A text is cut to this many characters before it is tokenised. Even with long tokens, no model reads further.
_MAX_CHARACTERS = 20 * MAX_TOKENS
_TOKENS_PER_BATCH = 8192
# The names under which models keep the prompt for a text that is searched, as opposed to a query.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")

Samples = NDArray[np.float32]


class Encoder(ABC):
    """A pretrained network, and the way to get an item's vector from it.

    Attributes:
        batch_size: How many items are decoded and encoded at once.
        preprocessor: The model's own tokeniser, image processor or feature extractor.
    """

    batch_size = 16

    def __init__(self, model: Any, preprocessor: Any) -> None:
        self.model = model
        self.preprocessor = preprocessor

    @abstractmethod
    def load(self, source: Any) -> Any:
        """Decode one item's text or file. If the file is damaged this may raise, and only that item is a gap."""

    @abstractmethod
    def encode(self, batch: list[Any]) -> Tensor:
        """Return the vectors of items that `load` has decoded: [items, width], on the model's device."""

    @abstractmethod
    def example(self) -> Any:
        """Return a decoded item, on which the model can be tried."""

    @torch.inference_mode()
    def vectors(self, batch: list[Any]) -> NDArray[np.float32]:
        """Return what `encode` gives, as a NumPy array."""
        return self.encode(batch).cpu().numpy()


class TextEncoder(Encoder):
    """A sentence-transformers model, with its own pooling, prompt and length. A plain text model is mean-pooled."""

    batch_size = 32

    def load(self, source: str | Path) -> str:
        text = media.load_text(source) if isinstance(source, Path) else source
        return text[:_MAX_CHARACTERS]

    def encode(self, batch: list[str]) -> Tensor:
        texts_at_once = max(1, _TOKENS_PER_BATCH // self.model.max_seq_length)
        return self.model.encode(
            batch,
            prompt_name=self._prompt_name(),
            batch_size=texts_at_once,
            convert_to_tensor=True,
            show_progress_bar=False,
        )

    def example(self) -> str:
        return "An item"

    def _prompt_name(self) -> str | None:
        for name in _DOCUMENT_PROMPTS:
            if self.model.prompts.get(name):
                return name
        return None


class TextTower(TextEncoder):
    """The text side of a model such as CLIP, through its projection."""

    def encode(self, batch: list[str]) -> Tensor:
        config = self.model.config.get_text_config()
        # SigLIP pools the last token position, and was trained with every text padded to the full length. So pad
        # likewise.
        length = min(config.max_position_embeddings, self.preprocessor.model_max_length)
        tokens = self.preprocessor(batch, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.model.device)).pooler_output


class ImageEncoder(Encoder):
    """An image model. The vector is what its own head would be given: its projection, pooled output or class token."""

    def load(self, source: Path) -> Any:
        return media.load_image(source)

    def encode(self, batch: list[Any]) -> Tensor:
        inputs = self.preprocessor(images=batch, return_tensors="pt").to(self.model.device)
        # A model with two towers, such as CLIP, has a method for each.
        forward = getattr(self.model, "get_image_features", self.model)
        return self._pool(forward(**inputs))

    def example(self) -> Any:
        return Image.new("RGB", (64, 64), "red")

    def _pool(self, output: Any) -> Tensor:
        # ViT's pooler is a dense layer that its classifier does not use, and that most checkpoints leave untrained.
        has_dense_pooler = hasattr(getattr(self.model, "pooler", None), "dense")
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None and not has_dense_pooler:
            return pooled.flatten(1)

        hidden = output.last_hidden_state
        if hidden.dim() == 4:
            # A convolutional network gives [images, channels, height, width].
            return hidden.mean((2, 3))
        has_class_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        if has_class_token:
            return hidden[:, 0]
        return hidden.mean(1)


class VideoEncoder(ImageEncoder):
    """An image model on a few frames of each video. The vector is the mean of the frames' unit vectors."""

    batch_size = 4

    def load(self, source: Path) -> list[Image.Image]:
        from pipeline.features.recordings import load_frames

        return load_frames(source)

    def encode(self, batch: list[list[Image.Image]]) -> Tensor:
        all_frames = []
        for video in batch:
            all_frames += video
        frame_vectors = normalize(super().encode(all_frames))
        by_video = frame_vectors.split([len(video) for video in batch])
        return torch.stack([vectors.mean(0) for vectors in by_video])

    def example(self) -> list[Image.Image]:
        return [super().example()]


class AudioEncoder(Encoder):
    """A sound model. The vector is its projection or pooled output, or else its last layer's mean over the clip."""

    batch_size = 4

    def load(self, source: Path) -> Samples:
        from pipeline.features.recordings import load_sound

        return load_sound(source, self.preprocessor.sampling_rate)

    def encode(self, batch: list[Samples]) -> Tensor:
        # A model such as Whisper pads every clip to a window of this many samples.
        window = getattr(self.preprocessor, "n_samples", None)
        if window is None:
            # Padding would change any other model's vector, so each clip is encoded by itself.
            return torch.cat([self._encode_alone(clip) for clip in batch])

        hidden = self._forward(batch).last_hidden_state
        vectors = []
        for clip, steps in zip(batch, hidden, strict=True):
            steps_with_sound = max(1, round(len(steps) * len(clip) / window))
            vectors.append(steps[:steps_with_sound].mean(0))
        return torch.stack(vectors)

    def example(self) -> Samples:
        return np.sin(np.arange(self.preprocessor.sampling_rate, dtype=np.float32))

    def _encode_alone(self, clip: Samples) -> Tensor:
        output = self._forward([clip])
        if "pooler_output" in output:
            return output.pooler_output
        return output.last_hidden_state.mean(1)

    def _forward(self, clips: list[Samples]) -> Any:
        inputs = self.preprocessor(clips, sampling_rate=self.preprocessor.sampling_rate, return_tensors="pt")
        # A model with two towers, such as CLAP, has a method for each.
        forward = getattr(self.model, "get_audio_features", self.model)
        return forward(**inputs.to(self.model.device))
