"""The importers of images, audio and EDF."""

import datetime
import os
import sys

import edfio
import numpy as np
import pytest
import scipy.fft
import soundfile
import torch
from PIL import Image

from hpcdl import UserError
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers import spectra
from hpcdl.data.importers.audio import import_audio, read_manifest
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.edf import EdfOptions, import_edf
from hpcdl.data.importers.images import import_images
from hpcdl.data.preprocessing import AudioSettings
from tests.data.test_importers import contents

GREY = (np.arange(24).reshape(4, 6) * 10).astype(np.uint8)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_every_kind_of_image_gives_the_same_pixels(tmp_path):
    grey, folder = Image.fromarray(GREY), tmp_path / "in"
    for mode in "L", "P", "RGB", "RGBA", "LA":
        save(grey.convert(mode), folder / "cat" / f"{mode}.PNG")
    save(Image.fromarray(GREY.astype(np.uint16) * 257), folder / "dog/deep/16.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    save(grey.rotate(90, expand=True), folder / "dog/turned.png", exif=turned)
    save(grey, folder / "dog/z.jpeg", quality=100)
    for clutter in "cat/.DS_Store", "cat/Thumbs.db", "README.txt":
        (folder / clutter).write_text("no image")
    import_images([folder], tmp_path / "set")
    x, y = contents(tmp_path / "set")
    assert y == ["cat"] * 5 + ["dog"] * 3
    assert (np.array(x[:7]) == GREY[:, :, None]).all()
    assert np.abs(np.array(x[7]) - GREY[:, :, None]).max() <= 2


def test_images_are_resized_only_on_request_and_bad_ones_skipped_only_on_request(tmp_path):
    save(Image.new("RGB", (6, 4), "red"), tmp_path / "in/a/1.png")
    wide = Image.new("RGB", (40, 10), "blue")
    wide.paste("white", (5, 0, 35, 10))
    save(wide, tmp_path / "in/b/1.png")
    with pytest.raises(UserError, match=r"b/1.png is 40 x 10 pixels.* 6 x 4. Give --size"):
        import_images([tmp_path / "in"], tmp_path / "set")
    (tmp_path / "in/a/2.png").write_bytes((tmp_path / "in/b/1.png").read_bytes()[:60])
    with pytest.raises(UserError, match=r"a/2\.png cannot be decoded"):
        import_images([tmp_path / "in"], tmp_path / "set", size=(2, 3))
    skipped = []
    import_images(
        [tmp_path / "in"], tmp_path / "set", (2, 3), True, watcher=Watcher(skipped=skipped.append)
    )
    assert contents(tmp_path / "set") == ([[[76] * 3] * 2, [[255] * 3] * 2], ["a", "b"])
    assert len(skipped) == 1


def test_names_that_are_not_utf_8_are_imported(tmp_path):
    save(Image.fromarray(GREY), tmp_path / "in" / os.fsdecode(b"caf\xe9/\xe9.png"))
    import_images([tmp_path / "in"], tmp_path / "set")
    assert contents(tmp_path / "set")[1] == ["caf\\udce9"]


def test_cifar_10_binary_files_keep_their_pixels_and_labels(tmp_path, random):
    planes = random.integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    records = b"\x09" + planes[0].tobytes() + b"\x03" + planes[1].tobytes()
    (tmp_path / "test_batch.bin").write_bytes(records)
    import_images([tmp_path / "test_batch.bin"], tmp_path / "set")
    assert contents(tmp_path / "set") == (np.moveaxis(planes, 1, 3).tolist(), ["truck", "cat"])
    (tmp_path / "test_batch.bin").write_bytes(records[:-1])
    with pytest.raises(UserError, match="not a CIFAR-10 binary file"):
        import_images([tmp_path / "test_batch.bin"], tmp_path / "other")


def test_a_missing_extra_prints_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UserError, match=r"pip install '\.\[images\]'"):
        import_images([tmp_path], tmp_path / "set")


def tone(hertz, rate, seconds=0.5):
    times = np.arange(int(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds) ** 2


def test_features_match_pytorchs_transform_and_scipys_cosines(random):
    signal, settings = random.normal(size=3001), AudioSettings(16_000)
    window = torch.hann_window(400, dtype=torch.float64)
    spectrum = torch.stft(
        torch.tensor(signal), 512, 160, 400, window, pad_mode="constant", return_complex=True
    )
    log_mel = np.log(spectrum.abs().T.numpy() ** 2 @ spectra.mel_filters(settings) + 1e-6)
    np.testing.assert_allclose(spectra.features(signal, settings), log_mel, atol=1e-9)
    cepstrum = scipy.fft.dct(log_mel, norm="ortho")[:, :13]
    np.testing.assert_allclose(
        spectra.features(signal, AudioSettings(16_000, "mfcc")), cepstrum, atol=1e-9
    )
    # 1 kHz is 1000 mel and 8 kHz 2840, so of 41 steps it is nearest the 14th.
    assert spectra.features(tone(1000, 16_000), settings)[25].argmax() == 13


def from_manifest(folder, text, **options):
    (folder / "list.csv").write_text(text, encoding="utf-8")
    import_audio(read_manifest(folder / "list.csv"), folder / "set", AudioSettings(0), **options)
    return Dataset(folder / "set")


def test_audio_is_resampled_and_mixed_to_mono(tmp_path):
    (tmp_path / "wav").mkdir()
    soundfile.write(tmp_path / "wav/a.wav", tone(440, 8000), 8000, "FLOAT")
    soundfile.write(tmp_path / "wav/b.flac", np.outer(tone(440, 44_100), [2, 0]), 44_100, "PCM_24")
    dataset = from_manifest(
        tmp_path, "Speaker;Path;Text\nann;wav\\a.wav; é,  b\nbo;wav/b.flac;ba\n"
    )
    assert (dataset.schema.preprocessing.rate, dataset.schema.classes) == (8000, tuple(" ,abé"))
    assert [each.text for each in dataset.sequences] == ["é, b", "ba"]
    assert (dataset.manifest.groups, dataset.lengths.tolist()) == (("ann", "bo"), [51, 51])
    np.testing.assert_allclose(*dataset.inputs(np.arange(102)).reshape(2, -1), atol=0.02)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("gone.wav,a", r"cannot read .*gone\.wav: No such file"),
        ("short.wav,a", r"short\.wav is truncated"),
        ("list.csv,a", "not a valid WAV or FLAC file"),
        ("empty.wav,a", r"empty\.wav lasts 0 s"),
        ("good.wav,", r"the text of .*good\.wav is empty"),
    ],
)
def test_bad_audio_is_named_with_its_line(tmp_path, row, words):
    soundfile.write(tmp_path / "good.wav", tone(440, 8000), 8000)
    soundfile.write(tmp_path / "empty.wav", [], 8000)
    (tmp_path / "short.wav").write_bytes((tmp_path / "good.wav").read_bytes()[:999])
    manifest = f"path,text\ngood.wav,a\n{row}\n"
    with pytest.raises(UserError, match=f"list.csv, line 3: .*{words}"):
        from_manifest(tmp_path, manifest)
    assert len(from_manifest(tmp_path, manifest, watcher=Watcher(skipped=print))) == 1


def wave(rate, windows):
    return 50 * np.sin(2 * np.pi * np.arange(30 * rate * windows) / rate)


def write_night(path, windows=12, rate=100, unit="uV", annotations=(), **options):
    eeg = wave(rate, windows) / {"uV": 1, "mV": 1000}[unit]
    signals = [
        edfio.EdfSignal(np.zeros(30 * windows), 1, label="Temp"),
        edfio.EdfSignal(eeg, rate, label="EEG Fpz-Cz", physical_dimension=unit),
        edfio.EdfSignal(-eeg, rate, label="EEG Pz-Oz", physical_dimension=unit),
    ]
    edfio.Edf(signals, annotations=annotations or None, **options).write(path)


def stages(*names):
    return [edfio.EdfAnnotation(30 * i, 30, f"Sleep stage {name}") for i, name in enumerate(names)]


NIGHT = [*stages(*"WWW1234R?WWWWW"), edfio.EdfAnnotation(31, None, "Lights off")]


def stored(folder):
    dataset = Dataset(folder)
    rows = np.arange(dataset.rows)
    return dataset, dataset.inputs(rows), dataset.labels(rows).tolist()


def test_edf_nights_are_paired_resampled_mapped_and_trimmed(tmp_path):
    write_night(tmp_path / "SC4001E0-PSG.edf")
    write_night(
        tmp_path / "SC4012E0-PSG.edf", rate=256, unit="mV", starttime=datetime.time(0, 0, 30)
    )
    edfio.Edf([], annotations=NIGHT).write(tmp_path / "SC4001EC-Hypnogram.edf")
    # Its clock starts a window before its signal's, across midnight.
    later = edfio.Edf([], annotations=stages(*"RRWW2WW"), starttime=datetime.time(23, 59, 30))
    later.write(tmp_path / "SC4012EH-Hypnogram.edf")
    options = EdfOptions(trim_wake=2, group=r"SC4(\d\d)")
    import_edf(sorted(tmp_path.glob("*.edf")), tmp_path / "set", options)

    dataset, x, y = stored(tmp_path / "set")
    assert dataset.schema.classes == ("W", "N1", "N2", "N3", "REM")
    assert y == [0, 0, 1, 2, 3, 3, 4, -1, 0] + [0, 0, 2, 0, 0]  # noqa: RUF005
    assert (dataset.manifest.groups, dataset.schema.shape) == (("00", "01"), (3000, 1))
    np.testing.assert_allclose(x[:, 50:, 0], np.tile(wave(100, 1)[50:], (14, 1)), atol=0.05)


def test_edf_follows_the_channels_window_and_label_map(tmp_path):
    write_night(tmp_path / "a.edf", 8, annotations=NIGHT[:8])
    changes = {"Sleep stage 4": "N4", "R": ""}
    options = EdfOptions(["pz-oz", "EEG Fpz-Cz"], 50, 15, label_changes=changes)
    import_edf([tmp_path / "a.edf"], tmp_path / "set", options)
    dataset, x, y = stored(tmp_path / "set")
    assert dataset.schema.classes == ("W", "N1", "N2", "N3", "N4", "REM")
    assert y == np.repeat([0, 0, 0, 1, 2, 3, 4, -1], 2).tolist()
    np.testing.assert_allclose(x[3], np.outer(wave(50, 1)[:750], [-1, 1]), atol=0.05)


def test_a_bad_edf_file_is_refused(tmp_path):
    def refused(words, **options):
        with pytest.raises(UserError, match=words):
            import_edf([tmp_path / "night1.edf"], tmp_path / "set", EdfOptions(**options))

    write_night(tmp_path / "night1.edf")
    edfio.Edf([], annotations=stages("W", "5")).write(tmp_path / "night2-hypnogram.edf")
    refused("night1.edf gives no stage for any window")
    refused("unknown stage 'Sleep stage 5'", hypnograms=[tmp_path / "night2-hypnogram.edf"])
    refused("no channel 'EEG Fpz-Oz'. Did you mean", channels=["EEG Fpz-Oz"])
    refused("less than one window", window_seconds=999)
    whole = (tmp_path / "night1.edf").read_bytes()
    for damaged in whole[:-999], whole[:300], b"<html>" * 99, b"":
        (tmp_path / "night1.edf").write_bytes(damaged)
        refused("night1.edf is not a valid EDF file")
