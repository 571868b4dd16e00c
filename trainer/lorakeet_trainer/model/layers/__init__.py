"""The layers and kernels that replace those of transformers and peft."""
