"""The framer's fast path must agree with the websockets library, however the bytes are split."""

from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from fpm.wire.websocket import Framer

LIMIT = 300

payloads = st.sampled_from([b"", b"hi", "ö".encode(), b"\xc3", b"\xb6", b"\x03\xe8"]) | st.builds(
    bytes, st.sampled_from([125, 126, LIMIT, LIMIT + 1])
)


@st.composite
def frames(draw):
    """Mostly sound, and otherwise with any first byte, or no mask."""
    first = draw(st.sampled_from([0x81, 0x82] * 4 + [0x01, 0x02, 0, 0x80, 0x88, 0x89, 0x8A, 0xC1]))
    sound = Frame(Opcode.BINARY, draw(payloads)).serialize(mask=draw(st.integers(0, 20)) < 20)
    return bytes([first]) + sound[1:]


def by_the_library(pieces):
    protocol = Protocol(Side.SERVER, max_size=LIMIT)
    messages = []
    for piece in pieces:
        protocol.receive_data(piece)
        for frame in protocol.events_received():
            if frame.opcode in (Opcode.TEXT, Opcode.BINARY):
                opcode, data = frame.opcode, b""
            elif frame.opcode is not Opcode.CONT:
                continue
            data += frame.data
            try:
                if frame.fin:
                    messages.append(data.decode() if opcode is Opcode.TEXT else data)
            except UnicodeDecodeError:
                protocol.fail(1007, "the text is not UTF-8")
    return messages, b"".join(protocol.data_to_send())


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(frames(), max_size=8), st.sampled_from([1, 2, 3, 7, 130, 10_000]))
def test_any_frames_split_anywhere_read_as_the_library_reads_them(pieces, step):
    framer, data, messages = Framer([], LIMIT), b"".join(pieces), []
    for at in range(0, len(data), step):
        if not framer.is_over:
            framer.feed(data[at : at + step])
        while framer.has_unread:
            if (message := framer.next_message()) is not None:
                messages.append(message)
    assert (messages, framer.take_output()) == by_the_library(pieces)


def test_frames_are_written_as_the_library_writes_them():
    for size in (0, 125, 126, 65535, 65536):
        for opcode in (Opcode.TEXT, Opcode.BINARY):
            written = Framer([], 0).frame(bytes(size), opcode is Opcode.TEXT)
            assert written == Frame(opcode, bytes(size)).serialize(mask=False)
