"""The presets with images and video."""

import pytest

TINY = {"layers": 2, "width": 24, "heads": 2, "batch": 1}
CLIP = {"frames": 2, "rows": 4, "columns": 6, "text_tokens": 3, "text_width": 8, "inner": 16}


def arguments(sizes):
    return [f"workload.arguments.{name}={size}" for name, size in sizes.items()]


def test_dit_has_the_published_size_and_work(run_here):
    """Table 4 of the DiT paper: 675M weights, and 118.64 G multiply-adds for one image."""
    case = run_here("workload=dit", "workload.step=forward", "pipeline=[workload,flops]").case
    assert case["size"]["parameters"] == pytest.approx(675e6, rel=1e-3)
    assert case["flops"]["model"] == pytest.approx(32 * 2 * 118.64e9, rel=1e-3)


@pytest.mark.parametrize(("preset", "sizes"), [("dit", TINY | {"size": 4}), ("video_dit", TINY | CLIP)])
def test_a_diffusion_model_trains_on_its_blocks(run_here, preset, sizes):
    stages = ["pipeline=[workload,benchmark]", "benchmark.iters=2", "benchmark.profile=false"]
    case = run_here(f"workload={preset}", *arguments(sizes), *stages).case
    assert (case["status"], case["work"]["step"]) == ("ok", "train")


def test_images_add_the_work_of_the_vision_tower(run_here):
    def flops(images):
        settings = ["workload.on_cpu=stand_in", "workload.step=forward", "pipeline=[workload,flops]"]
        cases = run_here("workload=vlm", f"workload.images={images}", *settings).result["cases"]
        return cases[0]["flops"]["model"], cases[1]["flops"]["model"]

    (small, large), (small_with, large_with) = flops(0), flops(2)
    # 8 images of 577 tokens, through 23 or 24 layers of 12 x 1,024^2 weights. Attention adds a tenth.
    assert 1.0 < (large_with - large) / (8 * 577 * 2 * 24 * 12 * 1024**2) < 1.2
    assert small_with > small


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("workload=dit workload.arguments.size=5", "multiple of the patch size"),
        ("workload=tiny workload.images=1", "as LLaVA does"),
        ("workload=vlm workload.images=4", "take 2304 tokens"),
    ],
)
def test_sizes_that_cannot_work_are_named(run_here, overrides, told):
    assert told in run_here(*overrides.split(), "pipeline=[workload]").result["error"]["message"]
