"""NVDEC decodes an H.264 stream in which each picture replaces one macroblock of the one before.

The rest comes from the decoder's reference picture, which thus has to outlive a suspend.
Macroblocks are raw samples (I_PCM), so the stream needs no encoder and is decoded exactly.
"""

import itertools
import re
import struct
import sys
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_void_p, cast, create_string_buffer
from types import SimpleNamespace

import numpy
import torch
from stepper import drive

ACROSS = 16  # macroblocks
SIDE = 16 * ACROSS
SURFACES = 20
H264, CHROMA_420, PREFER_ENGINE, END_OF_PICTURE = 4, 1, 4, 8
Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)


def golomb(*numbers):
    return "".join(f"{n + 1:b}".zfill(2 * (n + 1).bit_length() - 1) for n in numbers)


def aligned(bits):
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8, "big")


def unit(kind, body):
    return b"\0\0\0\1" + bytes([0x60 | kind]) + re.sub(b"\0\0(?=[\0-\3])", b"\0\0\3", body)


def stream():
    """Yields each picture's bytes, and the luma that they stand for."""
    random = numpy.random.default_rng(0)
    luma = numpy.zeros((SIDE, SIDE), numpy.uint8)

    def repaint(block):
        samples = random.integers(1, 256, (24, 16), numpy.uint8)  # the last 8 rows are chroma
        top, left = 16 * (block // ACROSS), 16 * (block % ACROSS)
        luma[top : top + 16, left : left + 16] = samples[:16]
        return samples.tobytes()

    # Baseline profile, level 3, CAVLC, one reference, pictures in order, and no deblocking.
    sequence = golomb(0, 0, 2, 1) + "0" + golomb(ACROSS - 1, ACROSS - 1) + "11001"
    picture = golomb(0, 0) + "00" + golomb(0, 0, 0) + "000" + golomb(0, 0, 0) + "1001"
    headers = unit(7, bytes([66, 0xC0, 30]) + aligned(sequence)) + unit(8, aligned(picture))
    body = aligned(golomb(0, 7, 0) + "0000" + golomb(0) + "00" + golomb(0, 1, 25))
    body += aligned(golomb(25)).join(map(repaint, range(ACROSS**2)))
    yield headers + unit(5, body + aligned("1")), luma
    for number in itertools.count(1):
        block = number % (ACROSS**2 - 1)  # never the last, so that some are skipped after it
        body = aligned(golomb(0, 5, 0) + f"{number % 16:04b}" + "000" + golomb(0, 1, block, 30))
        body += repaint(block) + aligned(golomb(ACROSS**2 - 1 - block) + "1")
        yield unit(1, body), luma


def call(name, *arguments):
    status = getattr(cuvid, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def record(layout, *fields):
    """A C structure, whose remaining fields are zero."""
    return create_string_buffer(struct.pack(layout, *fields), 512)


def states():
    x = torch.zeros(SIDE, SIDE, device="cuda")
    decoder, parser, decoded = c_void_p(), c_void_p(), []
    coded = SIDE, SIDE, SURFACES, H264, CHROMA_420, PREFER_ENGINE
    settings = record("3L2iL56x3L", *coded, SIDE, SIDE, 1)  # one output surface, in NV12
    call("cuvidCreateDecoder", byref(decoder), settings)

    @Callback
    def decode(_, picture):
        call("cuvidDecodePicture", decoder, c_void_p(picture))
        decoded.append(c_int.from_address(picture + 8).value)  # CurrPicIdx
        return 1

    callbacks = Callback(lambda *_: SURFACES), decode, Callback(lambda *_: 1)
    addresses = [cast(callback, c_void_p).value for callback in callbacks]
    call("cuvidCreateVideoParser", byref(parser), record("2I40x3P", H264, SURFACES, *addresses))
    for data, expected in stream():
        packet = record("2LP", END_OF_PICTURE, len(data), cast(data, c_void_p).value)
        call("cuvidParseVideoData", parser, packet)
        assert len(decoded) == 1, f"{len(decoded)} pictures came of one"
        frame, pitch, progressive = c_void_p(), c_int(), record("i", 1)
        call(
            "cuvidMapVideoFrame64", decoder, decoded.pop(), byref(frame), byref(pitch), progressive
        )
        view = {"data": (frame.value, False), "shape": (SIDE, pitch.value), "typestr": "|u1"}
        mapped = SimpleNamespace(__cuda_array_interface__=view | {"version": 2})
        luma = torch.as_tensor(mapped, device="cuda")[:, :SIDE].float()
        assert numpy.array_equal(luma.cpu().numpy(), expected), "the picture is wrong"
        call("cuvidUnmapVideoFrame64", decoder, frame)
        x = torch.sin(3 * x + luma)
        yield x


try:
    cuvid = CDLL("libnvcuvid.so.1")
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(77)
drive(torch, states())
