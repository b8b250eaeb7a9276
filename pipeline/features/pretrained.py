"""Loading a pretrained encoder from a folder or the hub. Only safetensors weights are read, and no code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from pipeline.config.errors import InputError
from pipeline.features import encoders
from pipeline.features.encoders import MOST_TOKENS, Encoder

_WEIGHTS = {"use_safetensors": True, "dtype": torch.float32}
# Heads and tokens that only training uses, which many checkpoints leave out.
_NEEDLESS = ("pooler.", "mask_token", "masked_spec_embed")


def revision_of(kind: str, name: str) -> str:
    """The commit that the hub has for this model now, or if it cannot be reached the one that was last downloaded."""
    from huggingface_hub import hf_hub_download

    with _refusing(kind, name):
        return Path(hf_hub_download(name, "config.json")).parent.name


@lru_cache(maxsize=1)
def load_encoder(kind: str, name: str, device: str, revision: str | None = None, pixels: int | None = None) -> Encoder:
    """`name` is a folder or a name on the hub. With a revision, transformers asks the hub to convert nothing."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_local = Path(name).is_absolute()
    place = {"revision": None if is_local else revision or revision_of(kind, name), "trust_remote_code": False}
    with _refusing(f"{kind} at {pixels} pixels" if pixels else kind, name):
        encoder = _text_encoder(name, device, place) if kind == "text" else _media_encoder(kind, name, device, place)
        if pixels:
            _resize(encoder.prepare, pixels)
        with torch.inference_mode():
            vectors = encoder.encode([encoder.example()] * 2)
        if vectors.dim() != 2 or not vectors.isfinite().all():
            raise ValueError("it does not give one vector for each item")
    return encoder


def _text_encoder(name: str, device: str, place: dict[str, Any]) -> Encoder:
    from transformers import MODEL_MAPPING, AutoConfig, AutoTokenizer

    if hasattr(MODEL_MAPPING[type(AutoConfig.from_pretrained(name, **place))], "get_text_features"):
        return encoders.TextTower(_model(name, device, place), AutoTokenizer.from_pretrained(name, **place))

    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device, model_kwargs=dict(_WEIGHTS), **place)
    model.max_seq_length = min(model.max_seq_length or MOST_TOKENS, MOST_TOKENS)
    if model.tokenizer.pad_token is None:
        model.tokenizer.pad_token = model.tokenizer.eos_token
    return encoders.TextEncoder(model.eval(), model.tokenizer)


def _media_encoder(kind: str, name: str, device: str, place: dict[str, Any]) -> Encoder:
    from transformers import AutoFeatureExtractor
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = _model(name, device, place)
    if kind == "audio":
        return encoders.AudioEncoder(model, AutoFeatureExtractor.from_pretrained(name, **place))
    encoder = encoders.ImageEncoder if kind == "image" else encoders.VideoEncoder
    return encoder(model, AutoImageProcessor.from_pretrained(name, **place))


def _resize(processor: Any, pixels: int) -> None:
    """Make it give images of this side, with the same share cropped away."""
    crops = getattr(processor, "do_center_crop", False)
    usual = max(filter(None, dict(processor.crop_size if crops else processor.size).values()))
    for key in ("size", "crop_size") if crops else ("size",):
        sides = getattr(processor, key)
        scaled = {name: round(side * pixels / usual) for name, side in dict(sides).items() if side}
        setattr(processor, key, type(sides)(**scaled))


def _model(name: str, device: str, place: dict[str, Any]) -> Any:
    from transformers import AutoModel

    model, loading = AutoModel.from_pretrained(name, output_loading_info=True, **_WEIGHTS, **place)
    if untrained := sorted(key for key in loading["missing_keys"] if not any(part in key for part in _NEEDLESS)):
        raise ValueError(f"its files lack weights such as {untrained[0]}, which would be random")
    return (model.get_encoder() if model.config.is_encoder_decoder else model).to(device).eval()


@contextmanager
def _refusing(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each architecture fails in its own way on what it was not made for.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot use '{name}' as an encoder of {kind}: {reason}. Set `encoder` to a model for {kind} with "
            "safetensors weights, on huggingface.co or in a folder."
        ) from None
