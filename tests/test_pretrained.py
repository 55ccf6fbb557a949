"""Pretrained extractors record which weights and settings they used, and a file cannot choose a download."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paper_repro import DPA, CertifiedClassifier, GaussianSmoothing, LaplaceSmoothing, compose, nest
from paper_repro.data.inputs import Arrays, Texts
from paper_repro.ensemble import format1, saving
from paper_repro.training import independence, sentences
from paper_repro.training.backbones import ResNetFeatures, TimmFeatures
from paper_repro.training.encoders import Encoder
from paper_repro.training.pretrained import PINNED
from paper_repro.training.sentences import MINILM, SentenceFeatures

FEW, NOISE = DPA(partitions=2), GaussianSmoothing(sigma=0.2)
SMALL = {"image_size": 16, "stages": (1,), "pretrained": False}
pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    ("mechanism", "given", "expected"),
    [
        (FEW, None, 0),
        (nest(FEW, NOISE), None, 0.2),
        (compose(FEW, NOISE), None, 0.2),
        (compose(FEW, NOISE), 0, 0),
        (compose(FEW, LaplaceSmoothing(scale=0.2)), None, 0),
    ],
)
def test_the_denoiser_follows_the_noise(mechanism, given, expected, digits):
    classifier = CertifiedClassifier(mechanism, 10, features=ResNetFeatures(denoise=given, **SMALL))
    assert classifier.fit(digits[0][:20], digits[1][:20]).ensemble_.recipe.encoder.extractors[0].denoise == expected


def test_the_precision_that_fit_chose_is_kept_on_other_hardware(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(independence.torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    classifier = CertifiedClassifier(FEW, 10, features=ResNetFeatures(**SMALL), device="cpu")
    classifier.fit(digits[0][:20], digits[1][:20]).save(tmp_path)
    monkeypatch.setattr(independence.torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    for again in (None, ResNetFeatures(**SMALL)):
        assert CertifiedClassifier.load(tmp_path, features=again).features[0].precision == "bfloat16"
    assert classifier.fit(digits[0][:20], digits[1][:20]).ensemble_.recipe.encoder.extractors[0].precision == "float32"


def test_a_model_that_is_not_pinned_must_be_passed_again(digits, tmp_path):
    def extractor(name="test_resnet"):
        return TimmFeatures(name, image_size=16, pretrained=False)

    x, y = digits[0][:40], digits[1][:40]
    (classifier := CertifiedClassifier(FEW, 10, features=extractor()).fit(x, y)).save(tmp_path)
    with pytest.raises(ValueError, match="downloads no model that a file names.*test_resnet"):
        CertifiedClassifier.load(tmp_path)
    with pytest.raises(ValueError, match="is not what this classifier was fitted with"):
        CertifiedClassifier.load(tmp_path, features=extractor("test_convnext"))
    assert np.array_equal(CertifiedClassifier.load(tmp_path, features=extractor()).ballots(x), classifier.ballots(x))


def test_a_branch_is_recorded_as_its_commit(tmp_path, monkeypatch):
    """The hub's client answers from its own cache when it is offline."""
    repository, commit = tmp_path / "models--someone--e5-tiny", "ab" * 20
    for name, text in (("refs/main", commit), (f"snapshots/{commit}/README.md", "")):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found = SentenceFeatures("someone/e5-tiny")
    assert (found.revision, found.prefix, SentenceFeatures(MINILM).prefix) == (commit, "query: ", "")
    with pytest.raises(ValueError, match="'someone/else' is no folder"):
        SentenceFeatures("someone/else")


def test_format_1_keeps_the_sentence_encoder_that_it_was_fitted_with():
    (entry,) = format1.upgraded({"layout": {"kind": "texts"}, "features": [{"kind": "SentenceFeatures"}]})["features"]
    del entry["kind"]
    assert SentenceFeatures(**entry) == SentenceFeatures(MINILM, revision=PINNED[MINILM], precision="float32")


def test_a_resumed_fit_keeps_its_features_and_a_finished_one_drops_them(digits, tmp_path, monkeypatch):
    classifier = CertifiedClassifier(DPA(partitions=60), 10, features=ResNetFeatures(**SMALL), workers=1)
    classifier.fit(digits[0][:200], digits[1][:200], folder=tmp_path, shard=(0, 2))
    with monkeypatch.context() as patch:
        patch.setattr(ResNetFeatures, "__call__", lambda *_: pytest.fail("the features were computed again"))
        classifier.fit(digits[0][:200], digits[1][:200], folder=tmp_path, shard=(1, 2))
    assert len(classifier.predict(digits[0][200:209])) == 9 and not list(tmp_path.rglob("features"))


def test_texts_keep_their_places_on_any_number_of_threads_and_no_two_share_a_model(monkeypatch, here):
    used = []

    def encoder(name, revision, precision, thread):
        def encode(texts, **options):
            used.append((thread, int(texts[0])))
            return np.array([[float(texts[0])]])

        return SimpleNamespace(max_seq_length=99, encode=encode)

    monkeypatch.setattr(sentences, "_encoder", encoder)
    for workers in (1, 3, 20):
        used.clear()
        found = Encoder((SentenceFeatures(MINILM),))(Texts(list(map(str, range(7)))), workers)
        assert found.data[:, 0].tolist() == list(range(7)) and all(thread == i % workers for thread, i in used)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bfloat16 instructions")
@pytest.mark.parametrize("bias", [True, False])
def test_a_prepacked_layer_computes_what_the_layer_does(bias):
    layer, x = torch.nn.Linear(40, 24, bias).bfloat16().requires_grad_(False), torch.ones(1, 5, 40).cumsum(1).bfloat16()
    torch.testing.assert_close(sentences._prepacked(layer)(x), layer(x))


class Remainder:
    costly = True

    def __init__(self, period):
        self.period = period

    def __repr__(self):
        return "Remainder()"

    def transform(self, x):
        return x % self.period


def test_the_cache_keeps_apart_records_that_round_alike_and_extractors_that_print_alike(tmp_path):
    x = 1700001280.0 + np.array([[10], [50]])  # float32 steps by 128 here
    for period in (7, 128):
        assert np.array_equal(Encoder((Remainder(period),), cache=tmp_path)(Arrays(x), keep=True).data, x % period)


def test_no_field_of_a_model_file_starts_a_download(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("it asked the hub"))
    CertifiedClassifier(FEW, 10).fit(*digits).save(tmp_path)
    about, entry = json.loads((tmp_path / "model.json").read_text()), {"kind": "SentenceFeatures", "revision": "x"}
    seal = saving._seal(about)
    monkeypatch.setattr(saving, "_seal", lambda _: seal)  # a forger can reseal the files
    for forged in ({"learner": entry}, {"features": [entry]}):
        (tmp_path / "model.json").write_text(json.dumps(about | forged))
        with pytest.raises(ValueError, match="downloads no model"):
            CertifiedClassifier.load(tmp_path)
