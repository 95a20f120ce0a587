"""RMS normalisation, for the steps of a patched model on a CPU."""
