"""The rotary embedding, for the steps of a patched model on a CPU."""
