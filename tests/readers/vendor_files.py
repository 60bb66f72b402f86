"""Write recordings as their recorders do, from the formats' descriptions."""

import gzip
import struct

import mne
import numpy as np

NAMES = ["P7", "Cz", "Fp1", "O2"]
START_MS = 1_774_874_219_000  # 2026-03-30 12:36:59 UTC
SATURATION_NANOVOLTS = -400_000_047


def generate_nanovolts(seconds=4, channels=4, sfreq=500, line_frequency=60, seed=0):
    """Noise and line noise on offsets as large as a dry electrode's, shape (channels, samples)."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * sfreq)) / sfreq
    signal = rng.normal(0, 20_000, (channels, len(times))) + 30_000 * np.sin(
        2 * np.pi * line_frequency * times
    )
    return (signal + np.linspace(-174e6, 174e6, channels)[:, None]).astype(np.int64)


def format_info_text(
    names, records, *, nic=2, accelerometer=False, sensor=False, sfreq=500, lost=0
):
    head = (
        "Step Details\nStep name: Rosalind drowsy\nStartDate (firstEEGtimestamp): 1774874219000\n"
        "Device class: ENOBIO\nDevice ID: NE-Wifi(00:07:80:AB:CD:EF)\n"
        f"Software's version: NIC v2.0.11.6\nAdditional channel: {'GSR' if sensor else 'NONE'}\n"
        if nic == 2
        else "StartDate (first EEG timestamp): 1774874219000\nDevice class: Enobio20\n"
        "Device MAC: 00:07:80:AB:CD:EF\nNIC version: v1.4.10\n"
        f"Additional channel status: {'ON' if sensor else 'OFF'}\n"
    )
    text = head + (
        f"\nEEG Settings\nNumber of EEG channels: {len(names)}\n"
        f"Number of records of EEG: {records}\nEEG sampling rate: {sfreq} Samples/second\n"
        f"Number of packets lost: {lost}{'(8.75%)' if nic == 1 else ''}\n"
        "EEG units: nV\nEEG montage: \n"
    )
    text += "".join(f"\tChannel {number}: {name}\n" for number, name in enumerate(names, 1))
    if nic == 2:
        text += f"Accelerometer data: {'ON' if accelerometer else 'OFF'}\n"
    if accelerometer:
        text += "\nNumber of channels of Accelerometer: 3\nAccelerometer units: mm/s^2\n"
    return text + "\nTrigger information:\n\tCode\tDescription\n\t5\tAsk Marguerite\n"


def write_easy(
    path, eeg=None, names=NAMES, *, markers=(), dropped=(), start=START_MS, sfreq=500, **header
):
    """Write a .easy and its .info. `markers` maps samples to codes; `dropped` rows are left out."""
    eeg = generate_nanovolts(channels=len(names), sfreq=sfreq) if eeg is None else eeg
    count = eeg.shape[1]
    codes = np.zeros(count, int)
    for sample, code in dict(markers).items():
        codes[sample] = code
    columns = [*eeg]
    if header.get("accelerometer"):
        columns += [np.full(count, -5), np.arange(count) // 5 % 1000, np.full(count, 9810)]
    if header.get("sensor"):
        columns.append(np.arange(count) % 77)
    columns += [codes, start + np.arange(count) * (1000 // sfreq)]
    rows = np.delete(np.column_stack(columns), list(dropped), axis=0).tolist()
    text = "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)
    info = path.with_name(path.name.removesuffix(".gz")).with_suffix(".info")
    info.write_text(format_info_text(names, len(rows), sfreq=sfreq, **header))
    return path


def write_nedf(path, steps, markers, *, accelerometer=True, sensor="OFF"):
    """Write 24-bit `steps`, shape (channels, samples), with a marker per sample."""
    montage = "".join(f"<Channel{n}>{name}</Channel{n}>" for n, name in enumerate(NAMES, 1))
    header = (
        "<nedf><NEDFversion>1.4</NEDFversion><StepDetails><StartDate_firstEEGTimestamp>"
        f"{START_MS}</StartDate_firstEEGTimestamp></StepDetails>"
        f"<AdditionalChannelStatus>{sensor}</AdditionalChannelStatus>"
        f"<NumberOfChannelsOfAccelerometer>{3 * accelerometer}</NumberOfChannelsOfAccelerometer>"
        f"<EEGSettings><TotalNumberOfChannels>{len(steps)}</TotalNumberOfChannels>"
        f"<NumberOfRecordsOfEEG>{steps.shape[1]}</NumberOfRecordsOfEEG>"
        f"<EEGSamplingRate>500</EEGSamplingRate><EEGMontage>{montage}</EEGMontage>"
        "</EEGSettings></nedf>"
    )
    body = bytearray(header.encode().ljust(10240, b"\0"))
    for index, sample in enumerate(steps.T.tolist()):
        if accelerometer and index % 5 == 0:
            body += struct.pack(">3h", -5, index // 5, 9810)
        body += b"".join(value.to_bytes(3, "big", signed=True) for value in sample)
        body += struct.pack(">i", markers[index])
    path.write_bytes(body)
    return path


def build_xdf_stream(name, stream_type, sfreq, times, samples, labels=(), unit="microvolts"):
    return locals()


def write_xdf(path, *streams):
    def chunk(tag, content):
        return struct.pack("<BIH", 4, len(content) + 2, tag) + content

    body = b"XDF:" + chunk(1, b"<info><version>1.0</version></info>")
    for number, stream in enumerate(streams, 1):
        key, samples = struct.pack("<I", number), stream["samples"]
        is_text = isinstance(samples, list)
        channels = "".join(
            f"<channel><label>{label}</label><unit>{stream['unit']}</unit></channel>"
            for label in stream["labels"]
        )
        header = (
            f"<info><name>{stream['name']}</name><type>{stream['stream_type']}</type>"
            f"<channel_count>{1 if is_text else samples.shape[1]}</channel_count>"
            f"<nominal_srate>{stream['sfreq']}</nominal_srate>"
            f"<channel_format>{'string' if is_text else 'double64'}</channel_format>"
            f"<desc><channels>{channels}</channels></desc></info>"
        )
        rows = b"".join(
            struct.pack("<Bd", 8, time)
            + (bytes([1, len(row.encode())]) + row.encode() if is_text else row.tobytes())
            for time, row in zip(stream["times"], samples, strict=True)
        )
        body += chunk(2, key + header.encode())
        body += chunk(3, key + struct.pack("<BI", 4, len(samples)) + rows)
        body += chunk(6, key + b"<info><sample_count>0</sample_count></info>")
    path.write_bytes(body)
    return path


def export_recording(path, names=NAMES, annotations=(), seconds=4, sfreq=500, scale=1.0, edit=None):
    """Save EEG without offsets through MNE, in the format of the suffix. Return it in volts."""
    volts = generate_nanovolts(seconds, len(names), sfreq) * 1e-9
    volts -= volts.mean(axis=1, keepdims=True)
    with mne.use_log_level("error"):
        raw = mne.io.RawArray(volts * scale, mne.create_info(names, sfreq, "eeg"))
        raw.set_meas_date(START_MS / 1000)
        if annotations:
            raw.set_annotations(mne.Annotations(*zip(*annotations, strict=True)))
        if edit:
            edit(raw)
        path.parent.mkdir(parents=True, exist_ok=True)
        raw.save(path) if path.suffix == ".fif" else raw.export(path)
    return volts


def list_sample_annotations(raw):
    """List each annotation as (first sample, samples, text)."""
    sfreq = raw.info["sfreq"]
    return [
        (
            round(annotation["onset"] * sfreq),
            round(annotation["duration"] * sfreq),
            annotation["description"],
        )
        for annotation in raw.annotations
    ]
