"""Looking into images, processes and hosts."""
