"""Calls into the peers' GPU kernels. `build_peers.py` copies these into the bundle; `_measure/peers.py` loads them."""
