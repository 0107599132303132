"""`plan --gpu` and `--gpus`."""

import json
import subprocess
from itertools import product
from pathlib import Path

import pytest

from stagewatch.config.architecture import architecture
from stagewatch.config.check import parse_spec
from stagewatch.config.continuation import CHANGES, Change, differences
from stagewatch.config.gpus import find_gpu
from stagewatch.config.load import load_spec, merge
from stagewatch.config.plan import plan, plan_on
from stagewatch.config.planning.fit import fleet_warnings
from stagewatch.config.planning.search import valid_layouts
from stagewatch.config.planning.speed import SpeedModel
from stagewatch.config.planning.text import render_plan
from stagewatch.config.problems import SpecError
from tests.config.specs import MINIMAL, spec_with, trainer_with
from tests.support.cluster import stagewatch

H100, GIB = find_gpu("h100-80gb"), 2**30
EXAMPLE = Path(__file__).parents[2] / "examples/cluster-3d.yaml"
SEVEN_B = {
    "model": {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32, "seq_len": 4096},
    "batch.global": 256,
}
SEARCHES = {
    "a default batch": ({}, 4),
    "a ramp-up": (
        {"batch": {"global": 48, "rampup": {"start": 12, "increment": 12, "samples": 99}}},
        6,
    ),
    "odd lengths": ({"curriculum": {"start": 6, "steps": 9, "multiple": 2}}, 16),
    "its own rounds": ({"parallel": {"pipeline": 2, "round_size": 2}, "batch.global": 4}, 16),
    "interleaved": (
        {"parallel": {"pipeline": 2, "schedule": "interleaved", "virtual_stages": 2}},
        2,
    ),
    "experts": (SEVEN_B | {"model.experts": 16, "parallel": {"data": 4, "expert": 4}}, 128),
    "thousands": (SEVEN_B | {"batch.global": 4096}, 4096),
}


@pytest.mark.parametrize(("changes", "gpus"), SEARCHES.values(), ids=SEARCHES)
def test_each_layout_is_valid_fits_and_trains_the_same(tmp_path, changes, gpus):
    file = tmp_path / "run.json"
    file.write_text(json.dumps({"trainer": merge(MINIMAL, changes)}))
    given = parse_spec(load_spec(file))
    layouts = plan_on(given, H100, gpus).layouts
    speeds = [layout.tokens_per_second for layout in layouts]
    assert speeds
    assert speeds == sorted(speeds, reverse=True)
    for layout in layouts:
        spec = parse_spec(load_spec(file, [f"{key}={value}" for key, value in layout.set.items()]))
        result = plan_on(spec, H100, None)
        assert (result.fits, result.ranks) == (True, gpus)
        assert max(rank.total for rank in result.memory) == layout.peak_bytes
        assert {CHANGES[key] for key in differences(given.trainer, spec.trainer)} <= {
            Change.HARMLESS
        }


def test_the_search_misses_no_split_that_the_rules_allow():
    base = {
        "model": {"layers": 6, "heads": 8, "kv_heads": 4, "family": "llama"},
        "batch.global": 12,
    }
    trainer, allowed = trainer_with(base), set()
    for pipeline, tensor, sequence, micro in product(
        (1, 2, 4, 8), *[(1, 2, 4, 8)] * 2, range(1, 13)
    ):
        axes = {"pipeline": pipeline, "tensor": tensor, "sequence": sequence}
        if data := 8 // (pipeline * tensor * sequence):
            try:
                spec_with(base | {"parallel": axes | {"data": data}, "batch.micro": micro})
            except SpecError:
                continue
            allowed.add((pipeline, tensor, sequence, micro))
    assert allowed == {
        (one.parallel.pipeline, one.parallel.tensor, one.parallel.sequence, one.batch.micro)
        for one in valid_layouts(trainer, architecture(trainer.model), 8)
    }


@pytest.mark.parametrize(("key", "tensors"), [("dropout", {1, 2}), ("attention_dropout", {1})])
def test_what_decides_dropouts_masks_stays(key, tensors):
    trainer = trainer_with({f"model.{key}": 0.1, "batch.micro": 2, "parallel.sequence": 2})
    found = list(valid_layouts(trainer, architecture(trainer.model), 8))
    assert {(one.batch.micro, one.parallel.sequence) for one in found} == {(2, 2)}
    assert {one.parallel.tensor for one in found} == tensors


def speed(**changes):
    trainer = trainer_with(merge(merge({}, SEVEN_B), changes))
    return SpeedModel(architecture(trainer.model), H100).tokens_per_second(trainer)


def test_each_known_cost_lowers_the_speed():
    plain = speed(parallel={"data": 16})
    assert 8 * speed() < plain < 16 * speed()
    assert speed(parallel={"data": 16}, model={"recompute": True}) < 0.8 * plain
    assert speed(parallel={"data": 16, "zero": 3}) < speed(parallel={"data": 16, "zero": 2}) < plain
    assert speed(parallel={"data": 2, "tensor": 8}) < plain
    piped = {"data": 4, "pipeline": 4}
    assert speed(parallel=piped) < speed(parallel=piped | {"schedule": "zero_bubble"}) < plain


def test_a_run_that_no_gpu_holds_is_warned_of_and_no_layout_is_made_up():
    spec = spec_with(SEVEN_B | {"batch.micro": 8})
    assert "No known GPU holds" in plan(spec).warnings[0]
    result = plan_on(spec, H100, 1)
    assert (result.fits, result.layouts) == (False, [])
    assert "No layout on that many GPUs fits" in render_plan(spec, result)


def test_the_fleet_is_too_small_only_as_far_as_its_gpus_are_known():
    small, large = "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3"
    for fleet in ([], [large], ["Some new GPU"]):
        assert not list(fleet_warnings(50 * GIB, fleet))
    assert next(fleet_warnings(50 * GIB, [small] * 8)).startswith("The fleet's GPUs are")
    for other in (large, "Some new GPU"):
        assert next(fleet_warnings(50 * GIB, [small, other])).startswith("Some of the fleet's")


def plan_example(*options):
    return subprocess.run(stagewatch("plan", EXAMPLE, *options), capture_output=True, text=True)


def test_the_printed_options_can_be_pasted():
    printed = plan_example("--gpu", "h100", "--gpus", "64").stdout
    options = printed.partition("To use the first, add")[2].partition("\n\n")[0]
    options = options.replace("\\", "").split()
    again = json.loads(plan_example("--gpu=h100-80gb", "--json", *options).stdout)
    assert (again["fits"], again["ranks"]) == (True, 64)


@pytest.mark.parametrize(
    ("option", "words"), [("--gpu=h9", "h100-80gb, a100"), ("--gpus=8", "--gpu h")]
)
def test_a_gpu_must_be_named_and_known(option, words):
    done = plan_example(option)
    assert done.returncode
    assert words in " ".join(done.stderr.split())
