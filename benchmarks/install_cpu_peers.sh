#!/bin/sh
# Optional: the peers that `topkern bench` and model_speed.py time on a CPU. Run it in topkern's environment.
set -e

# ggml and llama.cpp, compiled for this CPU. Needs a C++ compiler, and takes some minutes.
CMAKE_ARGS="-DGGML_NATIVE=ON" python -m pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf

# For x86 Linux. Its dependencies would replace torch, and its extension needs none of them.
python -m pip install --no-deps kt-kernel==0.7.2
