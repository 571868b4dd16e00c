"""Prompts to sample answers to, and the answers that plain transformers gives one at a time."""

import numpy as np
import torch

from lorakeet_trainer.model.draws import Draws

STOPS = list(range(150, 190))


def prompts_of(*lengths):
    draw = np.random.default_rng(0)
    return [draw.integers(2, 150, length).tolist() for length in lengths]


def tokens_computed(policy):
    """Returns a list that gets the number of tokens in each pass."""
    counts = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


@torch.no_grad()
def plain_sample(model, prompt, seed, temperature, most):
    draws = Draws([seed])
    answer = []
    while len(answer) < most and not (answer and answer[-1] in STOPS):
        logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[:, -1]
        answer += draws.tokens(logits / temperature, [0]).tolist()
    return answer
