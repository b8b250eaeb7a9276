"""Other encoders than the defaults: each is pooled in its own way, or refused. The networks are tiny and untrained."""

import json

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from pipeline.config.errors import InputError
from pipeline.features import pretrained
from tests.pipeline.features.test_features import TITLES, extract, picture

pytestmark = pytest.mark.xdist_group("encoders")

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "passage", ":"]
TEXTS = ["red", "blue red " * 20]


def tokenizer():
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def encoded(kind, folder, batch):
    with torch.inference_mode():
        return pretrained.load_encoder(kind, str(folder), "cpu").encode(batch)


def test_swin_is_pooled_by_its_mean(tmp_path):
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1], num_heads=[1], window_size=2)
    model, prepare = transformers.SwinModel(config).eval(), transformers.ViTImageProcessorPil(size=32)
    hidden = model(**prepare(picture("red"), return_tensors="pt")).last_hidden_state
    assert torch.allclose(
        encoded("image", saved(tmp_path, model, prepare), [picture("red")]), hidden.mean(1), atol=1e-5
    )


def test_both_of_clips_towers_go_through_their_projections(tmp_path):
    text = TINY | {"vocab_size": len(WORDS), "max_position_embeddings": 12, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.CLIPConfig(text_config=text, vision_config=TINY | {"image_size": 32}, projection_dim=6)
    model, prepare = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    tokens = tokenizer()(TEXTS, padding=True, truncation=True, max_length=12, return_tensors="pt")
    own = model(tokens["input_ids"], prepare(picture("red"), return_tensors="pt")["pixel_values"])
    saved(tmp_path, model, prepare, tokenizer())
    for kind, batch, expected in (("text", TEXTS, own.text_embeds), ("image", [picture("red")], own.image_embeds)):
        assert torch.allclose(torch.nn.functional.normalize(encoded(kind, tmp_path, batch)), expected, atol=1e-5)


def test_a_sentence_transformer_keeps_its_pooling_prompt_and_length(tmp_path):
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **TINY)).eval()
    modules = [Transformer(saved(tmp_path / "bert", bert, tokenizer()), max_seq_length=8), Pooling(16, "cls")]
    SentenceTransformer(modules=modules, prompts={"passage": "passage: "}).save(str(tmp_path / "own"))
    prompted = [f"passage: {text}" for text in TEXTS]
    tokens = tokenizer()(prompted, padding=True, truncation=True, max_length=8, return_tensors="pt")
    assert torch.allclose(encoded("text", tmp_path / "own", TEXTS), bert(**tokens).last_hidden_state[:, 0], atol=1e-5)


def test_a_model_of_another_kind_or_library_or_without_safetensors_is_refused(tmp_path):
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **TINY))
    saved(tmp_path / "bert", bert, tokenizer())
    saved(tmp_path / "pickled", bert.config, tokenizer())
    torch.save(bert.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    (tmp_path / "timm").mkdir()
    (tmp_path / "timm/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    for kind, name in (("image", "bert"), ("audio", "bert"), ("text", "pickled"), ("image", "timm")):
        with pytest.raises(InputError, match=f"as an encoder of {kind}.*Set `encoder`"):
            pretrained.load_encoder(kind, str(tmp_path / name), "cpu")


def test_pixels_sets_the_side_of_what_an_encoder_sees_or_is_refused(tmp_path):
    processor = transformers.BitImageProcessor(size={"shortest_edge": 256}, crop_size={"height": 224, "width": 224})
    saved(tmp_path / "any", transformers.Dinov2Model(transformers.Dinov2Config(**TINY)), processor)
    encoder = pretrained.load_encoder("image", str(tmp_path / "any"), "cpu", None, 98)
    assert encoder.prepare(images=[encoder.example()], return_tensors="pt")["pixel_values"].shape[2:] == (98, 98)
    saved(tmp_path / "fixed", transformers.ViTModel(transformers.ViTConfig(**TINY)), transformers.ViTImageProcessor())
    with pytest.raises(InputError, match="at 98 pixels"):
        pretrained.load_encoder("image", str(tmp_path / "fixed"), "cpu", None, 98)


def test_the_hub_is_never_asked_to_convert_a_model(tmp_path, monkeypatch):
    """The hub here has a model's config and no safetensors, as an old repository has."""
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **TINY))
    saved(tmp_path / "models--someone--old/snapshots" / (commit := "0" * 40), bert.config)
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("transformers.modeling_utils.cached_file", lambda *_, **__: None)
    monkeypatch.setattr("transformers.modeling_utils.has_file", lambda *_, **__: False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *given, **_: asked.append(given))
    with pytest.raises(InputError, match="safetensors"):
        pretrained.load_encoder("image", "someone/old", "cpu", commit)
    assert asked == []


@pytest.mark.slow
def test_vectors_are_cached_by_the_models_revision(tmp_path, monkeypatch):
    def encoded_now():
        return extract(tmp_path, TITLES, kind="text", column="title")[0].record.encoded

    assert encoded_now() == 4
    load, revision_of = pretrained.load_encoder, pretrained.revision_of
    monkeypatch.setattr(pretrained, "revision_of", lambda *_: "a later commit")
    monkeypatch.setattr(pretrained, "load_encoder", lambda *given: load(*given[:3], revision_of(*given[:2])))
    assert encoded_now() == 4
    assert len(list(tmp_path.glob("workspace/cache/vectors/*"))) == 2
