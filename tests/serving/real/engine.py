"""vLLM's own parser, models, weight loaders and LoRA layers, on a CPU and without its scheduler or server.

The release on PyPI has kernels for CUDA only. So attention is torch's here, routed experts are loaded and not run, and
every other layer takes the path that vLLM has for plain torch.
"""

import os
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

import torch
from torch.nn.functional import scaled_dot_product_attention

if not torch.version.cuda:
    # Multimodal models import torchvision, whose two compiled operators load only beside the CUDA build of torch.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's CPU worker begins with this import too.)
from vllm import SamplingParams, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.forward_context import set_forward_context
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader import get_model
from vllm.platforms.cpu import CpuPlatform
from vllm.renderers import ChatParams, renderer_from_config
from vllm.renderers.chat_utils.chat_template import load_chat_template
from vllm.utils.argparse_utils import FlexibleArgumentParser

_WITHOUT_KERNELS = ["--enforce-eager", "--dtype=float32", '--compilation-config={"custom_ops": ["none"]}']


def parse(words):
    """Returns what `vllm serve` makes of the words after its name."""
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", *map(str, words)])
    command.validate(arguments)
    arguments.model = arguments.model_tag or arguments.model
    return arguments


def configure(arguments):
    with (
        patch.object(CpuPlatform, "check_and_update_config"),  # It demands the CPU build's compiler.
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
    ):
        return AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


def _attention(prompts, layer, query, key, value):
    query, key, value = (
        part.reshape(prompts, len(part) // prompts, -1, layer.head_size).transpose(1, 2) for part in (query, key, value)
    )
    distance = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
    seen = (distance >= 0) & (distance < (layer.sliding_window or len(distance)))
    result = scaled_dot_product_attention(query, key, value, seen, scale=layer.impl.scale, enable_gqa=True)
    return result.transpose(1, 2).flatten(2).flatten(0, 1)


class Engine:
    def __init__(self, arguments, config):
        self.arguments, self.config, self._requests = arguments, config, {}
        self.model = get_model(vllm_config=config)
        if config.lora_config:
            self._adapters = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), self.model.embedding_modules)
            self.model = self._adapters.create_lora_manager(self.model, config)
        for module in arguments.lora_modules or ():
            self.add(module.name, module.path, module.is_3d_lora_weight)

    def add(self, name, path, is_fused=False):
        self._requests[name] = LoRARequest(name, len(self._requests) + 1, path, is_3d_lora_weight=is_fused)
        self._adapters.add_adapter(self._requests[name])

    @torch.no_grad()
    def logits(self, tokens, *names):
        """Runs the tokens once for each adapter's name, in one batch. None stands for the model with no adapter."""
        if self.config.lora_config:
            numbers = [self._requests[name].lora_int_id if name else 0 for name in names for _ in tokens]
            active = {self._requests[name] for name in names if name}
            self._adapters.set_active_adapters(active, LoRAMapping(numbers, numbers, is_prefill=True))
        ids, positions = torch.tensor(tokens * len(names)), torch.arange(len(tokens)).repeat(len(names))
        with (
            patch.object(Attention, "forward", lambda *parts: _attention(len(names), *parts)),
            set_forward_context(None, self.config),
        ):
            hidden = self.model(input_ids=ids, positions=positions, intermediate_tensors=None)
            return self.model.compute_logits(hidden).unflatten(0, (len(names), -1))

    def expert_weights(self):
        """Returns each layer's matrices of routed experts, with what vLLM holds of the first adapter added."""
        found = []
        for layer in (one for one in self.model.modules() if isinstance(one, FusedMoEWithLoRA)):
            parts = [b[0] @ a[0] for a, b in zip(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, strict=True)]
            # With gpt-oss's activation, vLLM takes the rows of the gate and the up in turns.
            alternates = layer.moe_config.activation == MoEActivation.SWIGLUOAI
            experts = layer.base_layer.routed_experts
            found.append(experts.w13_weight + torch.stack(parts, dim=2 if alternates else 1).flatten(1, 2))
            found.append(experts.w2_weight + layer.w2_lora_b_stacked[0][0] @ layer.w2_lora_a_stacked[0][0])
        return found

    def prompt(self, messages, **variables):
        """Returns the tokens that vLLM makes of a chat, and those that would end its answer."""
        renderer = renderer_from_config(self.config)
        try:
            template = load_chat_template(self.arguments.chat_template)
            chat = ChatParams(template, chat_template_kwargs={"add_generation_prompt": True} | variables)
            _, (rendered,) = renderer.render_chat([messages], chat)
            sampling = SamplingParams()
            stated = self.config.model_config.try_get_generation_config()
            sampling.update_from_generation_config(stated, renderer.get_eos_token_id())
            return rendered["prompt_token_ids"], sampling.all_stop_token_ids
        finally:
            renderer.shutdown()


@contextmanager
def started(words):
    """Loads the model and the adapters that these words of `vllm serve` name."""
    arguments = parse([*words, *_WITHOUT_KERNELS])
    config = configure(arguments)
    with (
        tempfile.TemporaryDirectory() as folder,
        set_current_vllm_config(config),
        patch.object(TritonExperts, "_supports_current_device", staticmethod(lambda: True)),
    ):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        try:
            distributed.initialize_model_parallel()
            yield Engine(arguments, config)
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
