"""A Piper voice speaks, and silero-vad listens."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import onnxruntime_outputs
from tests.support.outside import require_model, require_module, require_package_file
from tests.support.processes import run_script

VOICE_RATE = 22_050


def phrase(length, noise=0.0):
    """Piper's inputs: phonemes with padding between them, and marks at both ends."""
    phonemes = np.random.default_rng(length).integers(14, 39, length)
    ids = np.int64([[1, 0, *np.stack([phonemes, 0 * phonemes], 1).flat, 2]])
    scales = np.float32([noise, 1, noise])
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": scales}


@pytest.fixture(scope="module")
def voice_path():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return require_model("rhasspy/piper-voices", name)


@pytest.fixture(scope="module")
def voice(voice_path):
    return tw.load_model(voice_path)


@pytest.fixture(scope="module")
def detector_path():
    return require_package_file("silero-vad", "silero_vad/data/silero_vad.onnx")


@pytest.fixture(scope="module")
def recording(voice_path):
    """A function from a sample rate to speech, with a second of silence on either side."""
    speech = onnxruntime_outputs(voice_path, phrase(20))["output"].ravel()
    resample = require_module("scipy.signal").resample_poly
    return lambda rate: np.pad(resample(speech, rate, VOICE_RATE), rate).astype("f4")


@pytest.mark.parametrize("length", [4, 11])
def test_piper_speaks_as_on_onnx_runtime_without_noise(length, voice, voice_path):
    expected = onnxruntime_outputs(voice_path, phrase(length))["output"]

    audio = voice.run(phrase(length))["output"]

    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(audio, expected, rtol=0, atol=1e-3, strict=True)


def test_pipers_noise_follows_the_seed(voice):
    first, again, other = (voice.run(phrase(4, 0.667), seed=n)["output"] for n in (1, 1, 2))

    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(("rate", "step", "context"), [(16_000, 512, 64), (8_000, 256, 32)])
@pytest.mark.parametrize("batch", [1, 2])
def test_silero_vad_hears_as_on_onnx_runtime(rate, step, context, batch, detector_path, recording):
    audio = np.stack([recording(rate), recording(rate)[::-1]])[:batch]
    model = tw.load_model(detector_path)
    session = require_module("onnxruntime").InferenceSession(detector_path)

    def stream(run):
        state = np.zeros((2, batch, 128), "f4")
        for start in range(context, audio.shape[1] - step, step):
            chunk = audio[:, start - context : start + step]
            chance, state = run({"input": chunk, "state": state, "sr": np.array(rate)})
            yield chance

    chances = np.array(list(stream(lambda inputs: model.run(inputs).values())))

    expected = np.array(list(stream(lambda inputs: session.run(None, inputs))))
    assert expected.min() < 0.1 < 0.9 < expected.max()
    np.testing.assert_allclose(chances, expected, rtol=0, atol=1e-4, strict=True)


def test_silero_vads_own_code_runs_on_either_runtime(detector_path, recording, torch, tmp_path):
    np.save(audio := tmp_path / "audio.npy", recording(16_000))

    run_script(f"""
        import sys
        import numpy as np, silero_vad, torch
        import tilewright.interop.onnxruntime as ours

        def listen():
            model = silero_vad.load_silero_vad(onnx=True)
            audio = torch.from_numpy(np.load({str(audio)!r}))
            return type(model.session), silero_vad.get_speech_timestamps(audio, model)

        _, expected = listen()
        sys.modules["onnxruntime"] = ours
        assert expected and listen() == (ours.InferenceSession, expected)
    """)
