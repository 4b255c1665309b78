"""Sound files as people save them, and the front ends against their definitions in SciPy."""

import sys

import numpy as np
import pytest
import soundfile
from scipy import fft, signal

from onert_train.data import load_data, load_inputs
from onert_train.ir.errors import FileError, OptionError, UnsupportedError
from tests.data.test_images import model_of

RATE = 8000
WAVEFORM = model_of((800,), preprocessing={"sample_rate": RATE})


def tone(hertz, seconds, rate=RATE):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write(path, samples, rate=RATE, subtype=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype)
    return path


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels", "error"),
    [
        ("a.wav", 8000, "PCM_U8", 1, 0.01),
        ("a.WAV", 44100, "PCM_24", 2, 1e-3),
        ("a.wav", 4000, "FLOAT", 6, 1e-3),
        ("a.flac", 48000, "PCM_16", 2, 1e-3),
        ("a.ogg", 22050, "VORBIS", 1, 0.05),
    ],
)
def test_any_rate_depth_and_channels_give_the_same_waveform(tmp_path, name, rate, subtype, channels, error):
    path = write(tmp_path / name, np.tile(tone(300, 0.08, rate)[:, None], channels), rate, subtype)
    [x] = load_inputs(path, WAVEFORM)[0][:]
    np.testing.assert_allclose(x[100:540], tone(300, 0.08)[100:540], atol=error)
    assert not x[642:].any()


def test_long_recordings_lose_their_silence_and_stay_on_one_side(tmp_path):
    random = np.random.default_rng(0)
    for at in range(4):
        hiss = random.normal(0, 1e-3, RATE)
        write(tmp_path / f"beep/{at}.wav", hiss + np.pad(tone(300 + 50 * at, 0.3), (2400, 3200)))
        write(tmp_path / f"background/{at}.wav", hiss * np.linspace(0, 1, RATE) ** 3)
    data, _ = load_data(tmp_path, WAVEFORM)
    beeps = data.x[0][:][data.class_numbers() == data.classes.index("beep")]
    assert len(beeps) >= 4 * 5
    assert beeps.std(axis=1).min() > 0.2
    assert data.size - len(beeps) == 4 * 19
    assert load_data(tmp_path, WAVEFORM, silence_db=0)[0].size == 8 * 19
    train, held = data.split(0.25)
    assert len({*train.groups}) + len({*held.groups}) == 8


def test_a_table_labels_the_sounds_of_each_split(tmp_path):
    names = ["train/1.wav", "train/2.flac", "test/3.wav"]
    for at, name in enumerate(names):
        write(tmp_path / "data" / name, tone(200 * (at + 1), 0.1))
    (tmp_path / "data/labels.csv").write_text("file,label\n1,low\n2.flac,high\n3.wav,high\n")
    train, held = load_data(tmp_path / "data", WAVEFORM)
    assert [train.classes[at] for at in (*train.class_numbers(), *held.class_numbers())] == [
        "low",
        "high",
        "high",
    ]


def test_bad_files_are_named(tmp_path, monkeypatch):
    for at in range(40):
        write(tmp_path / f"{'ab'[at % 2]}/{at}.wav", tone(200 + at, 0.1))
    write(tmp_path / "a/mute.wav", np.zeros(800))
    write(tmp_path / "a/unscaled.wav", tone(300, 0.1) * 32768, subtype="FLOAT")
    (tmp_path / "b/phone.m4a").write_bytes(b"\0\0\0\x18ftypM4A ")
    with pytest.raises(
        FileError, match=r"(?s)mute.wav: it is silent.*unscaled.wav: .*-1 to 1.*phone.m4a: .*WAV"
    ):
        load_data(tmp_path, WAVEFORM)
    assert load_data(tmp_path, WAVEFORM, skip_bad=True)[0].size == 40
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(UnsupportedError, match=r"pip install 'onert-train\[audio\]'"):
        load_data(tmp_path, WAVEFORM)


@pytest.mark.parametrize(
    ("shape", "reading", "message"),
    [
        ((49, 10, 1), {}, "`front_end`.*mlperf-kws.*log-mel"),
        ((800,), {}, "`sample_rate=16000`"),
        ((49, 13), {"front_end": "mlperf-kws"}, "49 frames of 10, but the model takes"),
        ((49, 10), {"front_end": "mfcc"}, "one of mlperf-kws"),
        ((49, 10), {"front_end": "log-mel:hops=3"}, "hops=3.*hop=160"),
        ((49, 10), {"front_end": "log-mel", "sample_rate": 8000}, "high <= 4000"),
        ((800,), {"sample_rate": 8000, "augment": "flip"}, "not for sounds"),
    ],
)
def test_what_cannot_be_known_is_asked_for(tmp_path, shape, reading, message):
    for name in "ab":
        write(tmp_path / name / "1.wav", tone(300, 0.1))
    with pytest.raises(OptionError, match=message):
        load_data(tmp_path, model_of(shape), **reading)


def test_augmentation_moves_a_short_clip_and_adds_noise(tmp_path):
    for name in "ab":
        write(tmp_path / name / "1.wav", tone(300, 0.025))
    [x] = load_data(tmp_path, WAVEFORM, augment="shift,noise")[0].x
    seen = np.concatenate([x.for_epoch(0, epoch)[:] for epoch in range(20)])
    assert np.ptp((abs(seen) > 0.4).argmax(axis=1)) > 300
    assert 0 < seen.all(axis=1).mean() < 1
    np.testing.assert_allclose(np.square(seen).sum(axis=1), np.square(x[:1]).sum(), rtol=0.25)


def magnitudes(x, frame, hop, size):
    window = signal.get_window("hann", frame)
    return (
        abs(signal.stft(x, 1, window, frame, frame - hop, size, boundary=None, padded=False)[2])
        * window.sum()
    )


def triangles(points, edges):
    return np.array([np.interp(points, edges[at : at + 3], [0, 1, 0]) for at in range(len(edges) - 2)])


def tf_log_mel(x, frame, hop, bands, low, high, offset):
    def mel(hertz):
        return 2595 * np.log10(1 + hertz / 700)

    bank = triangles(mel(np.linspace(0, 8000, 257)), np.linspace(mel(low), mel(high), bands + 2))
    return np.log(bank @ magnitudes(x, frame, hop, 512) + offset).T


def mlperf(x):
    return fft.dct(tf_log_mel(x / x.max(), 480, 320, 40, 20, 4000, 1e-6))[:, :10] / np.sqrt(2 * 40)


def librosa_decibels(x):
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, 42)
    edges = np.array([200 / 3 * mel if mel < 15 else 1000 * np.exp(step * (mel - 15)) for mel in mels])
    bank = triangles(np.linspace(0, 8000, 1025), edges) * (2 / (edges[2:] - edges[:-2]))[:, None]
    decibels = 10 * np.log10(bank @ magnitudes(np.pad(x, 1024), 2048, 512, 2048) ** 2)
    return decibels.clip(decibels.max() - 80)


@pytest.mark.parametrize(
    ("front_end", "length", "reference"),
    [
        ("mlperf-kws", 16000, mlperf),
        ("log-mel", 15600, lambda x: tf_log_mel(x, 400, 160, 64, 125, 7500, 0.001)),
        ("log-mel:bands=40,hop=320,low=0", 8080, lambda x: tf_log_mel(x, 400, 320, 40, 0, 7500, 0.001).T),
        ("librosa", 8192, librosa_decibels),
        ("librosa:bands=40,mfcc=13", 8192, lambda x: fft.dct(librosa_decibels(x), axis=0, norm="ortho")[:13]),
    ],
)
def test_front_ends_follow_their_definitions(tmp_path, front_end, length, reference):
    x = np.random.default_rng(0).normal(0, 0.1, length) * np.geomspace(1, 1e-5, length)
    expected, path = reference(x), write(tmp_path / "a.wav", x, 16000, "FLOAT")
    [found] = load_inputs(path, model_of((*expected.shape, 1)), front_end=front_end, sample_rate=16000)
    np.testing.assert_allclose(found[:][0, ..., 0], expected, atol=1e-4)
