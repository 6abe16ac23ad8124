"""Protocol buffers by field number, for tests that must not share the product's code."""

from collections import defaultdict


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def encode(*fields):
    """Each is a number with an int, a str or bytes."""
    out = bytearray()
    for number, value in fields:
        if isinstance(value, int):
            out += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            out += varint(number << 3 | 2) + varint(len(data)) + data
    return bytes(out)


def _take(data, at):
    number = shift = 0
    while data[at] >= 128:
        number, shift, at = number | (data[at] - 128) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


def packed(data):
    numbers, at = [], 0
    while at < len(data):
        number, at = _take(data, at)
        numbers.append(number)
    return numbers


class Message:
    def __init__(self, data):
        self.all, at = defaultdict(list), 0
        while at < len(data):
            tag, at = _take(data, at)
            value, at = _take(data, at)
            if tag % 8 == 2:
                value, at = data[at : at + value], at + value
            self.all[tag >> 3].append(value)

    def get(self, number, default=0):
        return self.all[number][-1] if self.all[number] else default

    def messages(self, number):
        return [Message(data) for data in self.all[number]]
