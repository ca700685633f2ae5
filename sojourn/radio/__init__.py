"""Coverage, the channel and OFDMA, as pure NumPy."""
