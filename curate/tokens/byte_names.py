"""How vocabularies write single bytes."""

# Byte-level vocabularies write the bytes that do not print as the characters from U+0100 on.
BYTE_ALPHABET = {256 + place: byte for place, byte in enumerate([*range(33), *range(127, 161), 173])}
BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
