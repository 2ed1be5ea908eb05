"""Computes log-mel and MFCC features."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpcdl.data import HostArray
from hpcdl.data.preprocessing import AudioSettings
from hpcdl.errors import UserError

POWER_FLOOR = 1e-6  # keeps digital silence from dwarfing everything else
QUIETEST = 2e-5  # the deviation of a signal whose power is still near that floor


def _sizes(settings: AudioSettings) -> tuple[int, int, int]:
    """Return the lengths of a frame, a hop and the Fourier transform, in samples."""
    frame, hop = (round(ms * settings.rate / 1000) for ms in (settings.frame_ms, settings.hop_ms))
    return frame, hop, 1 << (frame - 1).bit_length()


def check_settings(settings: AudioSettings) -> None:
    frame, hop, _ = _sizes(settings)
    if frame < 2 or hop < 1 or not mel_filters(settings).any(axis=0).all():
        raise UserError(
            f"frames of {settings.frame_ms} ms at {settings.rate} Hz are too short for "
            f"{settings.bands} bands. Lower --bands, or raise --frame-ms."
        )
    if settings.features == "mfcc" and settings.coefficients > settings.bands:
        raise UserError("--coefficients cannot be more than --bands.")


@cache
def mel_filters(settings: AudioSettings) -> HostArray:
    """Return [frequency][band] triangles of height 1, evenly spaced on HTK's mel scale."""
    top = 2595 * np.log10(1 + settings.rate / 2 / 700)
    edges = 700 * (10 ** (np.linspace(0, top, settings.bands + 2) / 2595) - 1)
    frequencies = np.fft.rfftfreq(_sizes(settings)[2], 1 / settings.rate)
    triangles = (edges[band : band + 3] for band in range(settings.bands))
    return np.stack([np.interp(frequencies, corners, (0, 1, 0)) for corners in triangles], axis=1)


def features(signal: HostArray, settings: AudioSettings) -> HostArray:
    """Return [frame][feature], from Hann windows centred on every hop from the first sample."""
    frame, hop, size = _sizes(settings)
    padded = np.pad(signal, (frame // 2, frame - frame // 2))
    frames = sliding_window_view(padded, frame)[::hop] * np.hanning(frame + 1)[:-1]
    log_mel = np.log(np.abs(np.fft.rfft(frames, size)) ** 2 @ mel_filters(settings) + POWER_FLOOR)
    if settings.features == "log-mel":
        return np.asarray(log_mel)
    # The orthonormal DCT-II.
    orders, bands = np.arange(settings.coefficients), settings.bands
    cosines = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, orders))
    return np.asarray(log_mel @ (cosines * np.sqrt(np.where(orders, 2, 1) / bands)))
