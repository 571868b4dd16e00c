import tests.serving.real.engine  # noqa: F401  (It comes first, to set vLLM's variables and let torchvision load.)
