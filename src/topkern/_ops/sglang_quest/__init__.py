"""SGLang's variant of Quest, for `compat.sglang`."""
