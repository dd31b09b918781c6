"""The image file: its records, its layout on disk, and how it is written, read and replaced."""
