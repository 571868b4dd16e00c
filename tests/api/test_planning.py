"""Planning before a GPU is claimed. The model has Llama-3-8B's sizes, which benchmarks/plan.py checks."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lorakeet import Failure
from lorakeet.base import quantity_value
from lorakeet.manifest import parse_job
from lorakeet.memory import Footprint, MicroBatching, activation_bytes, micro_batch_tokens
from lorakeet.placement import GIB, Hardware, Placement, estimate, place
from lorakeet.planning import advice, allocator_limit, resolved
from lorakeet.reports import Report, estimate_for
from lorakeet.reserves import card_for, free_on, tensor_room
from lorakeet.sizing import disk_bytes
from lorakeet_trainer.train.micro_batches import packed_batches, share_out
from tests.support import reports
from tests.support.manifests import manifest

MATRICES = 32 * 218_103_808  # the values in the blocks


def model(quantization="none", scale=1, length=2048, **fields):
    """Returns the footprint of `scale` times the blocks, with 16 examples of one length in a step."""
    blocks = 32 * scale
    nf4 = scale * MATRICES * 33 // 64
    weights = nf4 if quantization == "nf4" else 2 * scale * MATRICES
    sizes = {
        "block_count": blocks,
        "block_weights": weights,
        "largest_block": weights // blocks,
        "nf4_weights": nf4,
        "other_weights": 2_101_354_496,
        "largest_matrix": 117_440_512,
        "trainable_parameters": 41_943_040 * scale,
        "block_activations": 184_544,
        "block_gradients": 73_728,
        "saved_by_compiling": 45_056,
        "block_input": 8192,
        "tiled_block": 69_760,
        "vocabulary": 128_256,
        "attention_scores": 192,
        "score_gradients": 320,
        "logits": 256_512,
        "longest_tokens": length,
        "step_tokens": 16 * length,
        "step_examples": 16,
        "target_share": 1.0,
    }
    return Footprint(**sizes | fields)


def spec_of(quantization="none", resources=None, **runtime):
    return parse_job(manifest(model={"quantization": quantization}, resources=resources or {}, runtime=runtime)).spec


def cards(count, gib, nodes=1):
    return Hardware(nodes, count, free_on(gib * GIB), 1024 * GIB)


def placed(spec, footprint, hardware, **options):
    return place(spec, footprint, footprint.block_sizes(), hardware, **options)


def fits(spec, footprint):
    try:
        return bool(resolved(spec, footprint))
    except Failure:
        return False


def planned(footprint, quantization="none", runtime=None, **resources):
    found = estimate_for(spec_of(quantization, resources, **runtime or {}), footprint)
    return found.gpus, found.strategy


@st.composite
def jobs(draw):
    """Draws a quantization, a footprint and the fields of `runtime`."""
    quantization = draw(st.sampled_from(["none", "nf4"]))
    footprint = model(quantization, draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([256, 2048, 8192, 65536])))
    strategy = draw(st.sampled_from(["auto", "auto", "replicate", "split", "shard"]))
    runtime = {
        "strategy": strategy,
        "offload": "none" if strategy == "shard" else draw(st.sampled_from(["none", "none", "cpu", "disk"])),
        "attention": draw(st.sampled_from(["auto", "auto", "eager"])),
        "activationCheckpointing": draw(st.sampled_from(["auto", "auto", "always", "never"])),
        "tiling": draw(st.sampled_from(["auto", "auto", "always", "never"])),
        "activationOffload": draw(st.sampled_from(["auto", "auto", "always", "never"])),
    }
    return quantization, footprint, runtime


CARDS = st.sampled_from([8, 12, 16, 24, 40, 80])
GPUS = st.sampled_from([1, 2, 4, 8])


class TestStatedCards:
    def test_auto_takes_the_fewest_gpus_and_the_fastest_strategy(self):
        assert planned(model(), gpus="auto", gpuMemory="24Gi") == (1, "replicate")
        assert planned(model(), gpus="auto", gpuMemory="16Gi") == (2, "shard")
        assert planned(model(scale=8), gpus="auto", gpuMemory="80Gi") == (2, "shard")
        assert planned(model("nf4", 8), "nf4", gpus="auto", gpuMemory="80Gi") == (1, "replicate")
        assert planned(model(), gpus="auto", gpuMemory="16Gi", nodes=2) == (1, "shard")
        assert planned(model(), runtime={"offload": "cpu"}, gpus="auto", gpuMemory="16Gi") == (1, "replicate")

    def test_without_a_card_nothing_is_planned_or_refused(self):
        spec = spec_of(resources={"gpus": 2})
        assert resolved(spec, model(scale=8)) == spec and planned(model(scale=8), gpus=2) == (None, None)

    @given(jobs(), CARDS)
    @pytest.mark.slow
    def test_auto_agrees_with_trying_each_count(self, job, gib):
        quantization, footprint, runtime = job

        def spec(gpus):
            return spec_of(quantization, {"gpus": gpus, "gpuMemory": f"{gib}Gi"}, **runtime)

        if fitting := [count for count in range(1, 9) if fits(spec(count), footprint)]:
            assert resolved(spec("auto"), footprint).resources.gpu_count == fitting[0]
        else:
            with pytest.raises(Failure, match="does not fit on up to 8 GPUs"):
                resolved(spec("auto"), footprint)

    @given(jobs(), GPUS, CARDS)
    def test_the_trainer_does_what_the_check_planned_within_the_host_request(self, job, gpus, gib):
        quantization, footprint, runtime = job
        spec = spec_of(quantization, {"gpus": gpus, "gpuMemory": f"{gib}Gi"}, **runtime)
        assume(fits(spec, footprint))
        found = estimate_for(spec, footprint)
        placement = placed(spec, footprint, cards(gpus, gib))
        assert placement.strategy == found.strategy
        assert placement.peak_bytes <= 0.92 * allocator_limit(free_on(gib * GIB))
        processes = 1 if placement.strategy == "split" else gpus
        on_host = [tier for _, tier in placement.blocks].count("cpu") * footprint.largest_block
        assert processes * (on_host + 3 * GIB) < quantity_value(found.host_memory)

    def test_the_host_request_has_only_what_the_card_cannot_hold(self):
        unknown, small, large = (
            estimate(spec_of(resources=card, offload="cpu"), model())[1] / GIB
            for card in ({}, {"gpuMemory": "16Gi"}, {"gpuMemory": "80Gi"})
        )
        assert 3 < large < 5 and unknown - large == pytest.approx(13, abs=0.01) and 4 < small - large < 6.5

    def test_a_card_that_is_smaller_than_stated_does_not_overfill_the_pod(self):
        spec = spec_of(resources={"gpuMemory": "80Gi"}, offload="cpu")
        with pytest.raises(Failure, match=r"lower resources\.gpuMemory"):
            placed(spec, model(), cards(1, 12))

    @pytest.mark.parametrize(
        ("resources", "runtime", "message"),
        [
            ({"gpuMemory": "80"}, {}, "with its unit"),
            ({"gpuMemory": "16Gi"}, {}, "does not fit on 1 GPU of 16Gi: with strategy replicate, a GPU needs 20Gi"),
            ({"gpuMemory": "12Gi", "memory": "4Gi"}, {"offload": "cpu"}, r"do not fit in resources\.memory"),
            ({"gpuMemory": "80Gi"}, {"maxMemory": {"gpu": "8Gi"}}, r"exceed runtime\.maxMemory\.gpu"),
        ],
    )
    def test_a_refusal_names_its_cause(self, resources, runtime, message):
        with pytest.raises(Failure, match=message):
            resolved(spec_of(resources=resources, **runtime), model())


class TestEstimate:
    @given(jobs(), GPUS)
    def test_a_card_of_the_estimate_holds_the_plan_and_the_pod_holds_the_rest(self, job, gpus):
        quantization, footprint, runtime = job
        spec = spec_of(quantization, {"gpus": gpus}, **runtime)
        card, host = estimate(spec, footprint)
        placement = placed(spec, footprint, cards(gpus, card / GIB))
        assert placement.peak_bytes <= tensor_room(free_on(card)) + 1
        processes = 1 if placement.strategy == "split" else gpus
        on_host = [tier for _, tier in placement.blocks].count("cpu") * footprint.largest_block
        assert processes * (on_host + 3 * GIB) < host

    @given(st.floats(1, 2**40), st.floats(0, 2**36))
    def test_the_card_for_some_tensors_is_the_smallest_with_room_for_them(self, size, stranded):
        card = card_for(size, stranded)
        assert tensor_room(free_on(card - 8), stranded) < size <= tensor_room(free_on(card), stranded)

    def test_the_allocator_leaves_a_gib_or_an_eighth_of_a_small_card(self):
        assert [allocator_limit(gib * GIB) / GIB for gib in (80, 8, 4)] == [79, 7, 3.5]

    def test_a_quantized_shard_requests_no_host_memory_for_weights(self):
        small, large = (
            estimate(spec_of("nf4", {"gpus": 8}, strategy="shard"), model("nf4", scale, trainable_parameters=0))[1]
            for scale in (1, 8)
        )
        assert small == large < 8 * 4 * GIB

    def test_offload_to_disk_fills_only_the_request_of_a_large_node(self):
        footprint = model(scale=20)
        tiers = [tier for _, tier in placed(spec_of(offload="disk"), footprint, cards(1, 40)).blocks]
        assert tiers.count("cpu") == 32 * GIB // footprint.largest_block and tiers.count("disk") > 400

    def test_eager_attention_grows_with_the_square_of_the_length(self):
        def taken(length, attention):
            return activation_bytes(model(length=length), MicroBatching(length, 0), attention)

        # Each of 32 heads keeps six bytes of each pair of tokens in each of 32 blocks: 96 GiB at 4,096 tokens.
        assert 96 * GIB < taken(4096, "eager") - taken(4096, "auto") < 100 * GIB
        assert taken(8192, "auto") == 2 * taken(4096, "auto") and taken(8192, "eager") > 3.5 * taken(4096, "eager")

    def test_one_long_answer_counts_among_short_ones(self):
        usual, with_it = (
            estimate(spec_of(tiling="never"), model(length=16384, target_share=0.01, most_targets=most))[0]
            for most in (200, 16000)
        )
        assert with_it - usual > 16000 * 256_512

    def test_a_compiled_run_recomputes_less(self):
        eager, compiled = (placed(spec_of(), model(), cards(1, 26), compiled=it) for it in (False, True))
        assert compiled.micro_batching.recomputed < eager.micro_batching.recomputed

    @given(st.lists(st.integers(2, 600), min_size=1, max_size=24), st.booleans(), st.integers(1, 4000), GPUS)
    def test_no_micro_batch_has_more_tokens_than_planned(self, lengths, alike, budget, ranks):
        lengths = [lengths[0]] * len(lengths) if alike else lengths
        step = {"step_tokens": sum(lengths), "largest_step_tokens": sum(lengths), "step_examples": len(lengths)}
        bound = micro_batch_tokens(model(length=max(lengths), **step), budget, ranks)
        for share in share_out(lengths, ranks):
            own = [lengths[index] for index in share]
            assert all(sum(own[index] for index in batch) <= bound for batch in packed_batches(own, budget))

    def test_a_report_of_the_first_release_is_planned_from(self):
        footprint = Report.model_validate(reports.checked()).footprint
        assert planned(footprint, gpus="auto", gpuMemory="16Gi") == (2, "shard")
        assert "nf4" not in advice(spec_of(), footprint, cards(1, 16))  # It does not say what nf4 would save.

    def test_the_largest_footprint_fits_a_termination_message(self):
        optional = (name for name, field in Footprint.model_fields.items() if field.default in (0, None))
        sizes = {name: 40_000_000_000 for name in optional if Footprint.model_fields[name].annotation is not bool}
        footprint = model(scale=4, **sizes | {"uneven_blocks": [40_000_000_000 + index for index in range(128)]})
        report = Report.model_validate(reports.checked(footprint=footprint.dump(), message="x" * 4000))
        assert Report.parse(report.to_termination_message()).footprint == footprint


def follow(option, quantization, footprint, resources, runtime):
    """Returns the spec and the footprint after a user has done what one option of the advice says."""
    resources = dict(resources)
    runtime = dict(runtime)
    length = footprint.longest_tokens
    for change in option.split(" and "):
        if found := re.fullmatch(r"set runtime\.maxMemory\.gpu to (\w+)", change):
            runtime["maxMemory"] = {"gpu": found[1]}
        elif found := re.fullmatch(r"set runtime\.(\w+) to (\w+)", change):
            assert runtime.get(found[1]) != found[2]
            runtime[found[1]] = found[2]
        elif change == "set model.quantization to nf4":
            assert quantization != "nf4"
            quantization = "nf4"
        elif found := re.fullmatch(r"lower training\.maxLength to (\d+)", change):
            length = int(found[1])
        elif found := re.fullmatch(r"use (?:(\d+) nodes of )?(\d+) GPUs", change):
            resources |= {"nodes": int(found[1] or 1), "gpus": int(found[2])}
        else:
            resources["gpuMemory"] = re.fullmatch(r"use GPUs with at least (\w+)", change)[1]
    return spec_of(quantization, resources, **runtime), model(quantization, footprint.block_count // 32, length)


class TestAdvice:
    def test_it_lists_each_change_that_is_enough(self):
        assert advice(spec_of(), model(), cards(1, 16)) == (
            "set model.quantization to nf4, or set runtime.offload to cpu, or use 2 GPUs, "
            "or use GPUs with at least 20Gi"
        )

    def test_the_length_is_the_greatest_that_fits(self):
        text = advice(spec_of("nf4"), model("nf4", length=262144), cards(1, 16))
        length = int(re.search(r"maxLength to (\d+)", text)[1])
        spec = spec_of("nf4", {"gpuMemory": "16Gi"})
        assert fits(spec, model("nf4", length=length)) and not fits(spec, model("nf4", length=length + 128))
        assert "nf4" not in text and "offload" not in text  # The activations alone are too large.

    def test_smaller_images_are_advised_only_where_they_would_help(self):
        def advised(gib, **sizes):
            return "lower images.maxPixels" in advice(spec_of(), model(image_activations=16384, **sizes), cards(1, gib))

        assert advised(24, image_work=12 * GIB, image_tokens=1024)
        assert advised(24, image_token_work=2**23, image_tokens=2000)
        assert not advised(24, image_work=12 * GIB)  # This processor gives every image one size.
        assert not advised(16, image_work=GIB // 8, image_tokens=256)  # The weights alone are too large.

    def test_a_model_that_is_always_eager_is_not_told_to_change_that(self):
        spec = spec_of(attention="eager")
        assert "runtime.attention" in advice(spec, model(length=8192), cards(1, 40))
        assert "runtime.attention" not in advice(spec, model(length=8192, eager_only=True), cards(1, 40))

    @given(jobs(), GPUS, CARDS)
    @pytest.mark.slow
    def test_every_option_makes_a_refused_job_fit(self, job, gpus, gib):
        quantization, footprint, runtime = job
        resources = {"gpus": gpus, "gpuMemory": f"{gib}Gi"}
        spec = spec_of(quantization, resources, **runtime)
        assume(not fits(spec, footprint))
        for option in advice(spec, footprint, cards(gpus, gib)).split(", or "):
            assert fits(*follow(option, quantization, footprint, resources, runtime)), option

    @given(jobs(), GPUS, CARDS)
    @pytest.mark.slow
    def test_after_a_wrong_plan_every_option_leaves_more_of_the_card_free(self, job, gpus, gib):
        quantization, footprint, runtime = job
        resources = {"gpus": gpus, "gpuMemory": f"{gib}Gi"}
        spec = spec_of(quantization, resources, **runtime)
        assume(fits(spec, footprint))

        def share_used(spec, footprint):
            return estimate(spec, footprint)[0] / quantity_value(spec.resources.gpu_memory)

        for option in advice(spec, footprint, cards(gpus, gib)).split(", or "):
            after = follow(option, quantization, footprint, resources, runtime)
            assert share_used(*after) < 0.95 * share_used(spec, footprint), option


class TestHostLimits:
    def test_a_memory_limit_that_cannot_hold_the_processes_is_refused_with_one_that_can(self):
        resources = {"gpus": 8, "gpuMemory": "80Gi", "memory": "4Gi"}
        with pytest.raises(Failure, match=r"resources.memory \(4Gi\) is too small") as refusal:
            resolved(spec_of(resources=resources), model())
        advised = re.search(r"raise it to (\w+)", refusal.value.message)[1]
        assert fits(spec_of(resources=resources | {"memory": advised}), model())

    def test_a_small_card_and_a_small_limit_get_advice_for_both(self):
        spec = spec_of(resources={"gpus": 1, "gpuMemory": "2Gi", "memory": "8Gi"}, offload="cpu")
        with pytest.raises(Failure, match=r"use GPUs with at least \w+ and .*remove resources.memory"):
            resolved(spec, model())

    def test_a_card_that_is_sold_as_24_gb_keeps_within_the_request_for_24_gi(self):
        spec = spec_of(resources={"gpus": 2, "gpuMemory": "24Gi"}, offload="cpu")
        placement = placed(spec, model(scale=9), Hardware(1, 2, 21.3 * GIB, 1024 * GIB))
        assert {tier for _, tier in placement.blocks} == {"device", "cpu"}

    def test_the_disk_request_has_room_for_what_every_process_writes(self):
        spec = spec_of(resources={"gpus": 8, "gpuMemory": "40Gi"}, offload="disk", strategy="replicate")
        footprint = model(scale=9)
        on_disk = [tier for _, tier in placed(spec, footprint, cards(8, 40)).blocks].count("disk")
        assert disk_bytes(spec, footprint) == pytest.approx(8 * on_disk * footprint.largest_block, rel=0.01)


def test_a_split_whose_first_gpu_keeps_to_the_cap_runs_with_a_warning():
    spec = spec_of(resources={"gpus": 4}, strategy="split", maxMemory={"gpu": "4119Mi"})
    assert "warning: a GPU holds more" in placed(spec, model(), cards(4, 80)).why


def test_a_card_of_absurd_size_is_planned_like_any_large_one():
    assert planned(model(), gpus="auto", gpuMemory="9" * 400) == (1, "replicate")


def test_a_placement_is_built_with_its_released_keyword():
    assert Placement("replicate", "", [], cut=MicroBatching(8, 0)).micro_batching == MicroBatching(8, 0)
