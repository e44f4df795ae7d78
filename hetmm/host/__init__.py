"""The host side of a transfer: copying, converting and scanning blocks on many cores."""
