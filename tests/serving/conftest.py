from importlib.util import find_spec

collect_ignore = [] if find_spec("vllm") else ["real"]  # `make test-serving` installs what those tests need.
