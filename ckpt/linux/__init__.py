"""The kernel's interfaces, as thin typed functions that raise OSError."""
