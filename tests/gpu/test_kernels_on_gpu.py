"""The fused kernels as a GPU runs them, against the plain forms. A rehearsal interprets them, at small sizes."""

from unittest import mock

import pytest
import torch
from support import fused, replay
from support.bench import Bench
from support.clips import unlike_rows
from support.tiny import ALL_FAMILIES

from open_r1_video.generation.graphs import DecodeSchedule, Replayer, capture_cuda_graph
from open_r1_video.kernels import decoding, layers
from open_r1_video.kernels.kernel import Kernel, random_source
from open_r1_video.kernels.products import add_product
from open_r1_video.losses import fused as loss
from open_r1_video.losses.chunked import chunked_loss
from open_r1_video.losses.terms import DivergenceTerm, Scores
from open_r1_video.models.hidden import completion_states
from open_r1_video.settings.distillation import DIVERGENCES, Objective

pytestmark = pytest.mark.slow
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bf16
VOCABULARY, COLUMNS, TOKENS = (151936, 3500, 100) if ON_GPU else (999, 80, 4)
JSD = "jsd", 0.5, 1.0
AT_REAL_SIZES = {
    "qwen3 norm": (layers.rms_norm, 2048, False),
    "qwen3_5 norm": (layers.rms_norm, 256, True),
    "qwen3 swiglu": (layers.swiglu_forward, 6144),
    "qwen3 swiglu gradient": (layers.swiglu_backward, 6144),
    "qwen3 rotary": (layers.rotary, 16, 8, 128, 128),
    "qwen3_5 rotary": (layers.rotary, 8, 2, 256, 64),
    "qwen3 append": (decoding.append, 16, 8, 128, 128, True, False),
    "qwen3_5 append": (decoding.append, 8, 2, 256, 64, True, True),
    "qwen3 attend": (decoding.attend, 16, 8, 128, COLUMNS),
    "qwen3_5 attend": (decoding.attend, 8, 2, 256, COLUMNS),
    "qwen3 softmax": (loss.normalize, VOCABULARY, 1.0),
    "qwen3 token gradient": (loss.token_gradient, VOCABULARY, 1.0),
    "qwen3 divergence": (loss.divergence_sums, VOCABULARY, 1.0, JSD),
    "qwen3 divergence gradient": (loss.divergence_gradient, VOCABULARY, 1.0, JSD),
    "qwen3 first product": (add_product, True),
    "qwen3 later product": (add_product, False),
}


@pytest.fixture(autouse=True)
def no_kernel_is_turned_off():
    with fused.fresh_kernels("cuda") if ON_GPU else fused.on_cpu():
        yield
        assert not fused.failed_kernels()


def plain_forms():
    return mock.patch.object(Kernel, "wanted", False)


@pytest.fixture
def bench_on_device(tiny, media, tmp_path):
    def make(family):
        with mock.patch.dict("os.environ"):  # a CPU trainer sets DS_ACCELERATOR
            bench = Bench(tiny(family), unlike_rows(), media, tmp_path)
        bench.model.to(DEVICE)
        bench.features = {visual: features.to(DEVICE) for visual, features in bench.features.items()}
        return bench

    return make


@pytest.mark.parametrize("name", AT_REAL_SIZES)
def test_each_kernel_passes_its_check_at_the_2bs_sizes(name):
    kernel, *sizes = AT_REAL_SIZES[name]
    assert kernel.error(DEVICE, HALF, *sizes) <= 1


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_graphs_of_one_batch_give_the_plain_tokens_for_the_next(bench_on_device, family):
    bench, capture = bench_on_device(family), mock.Mock(wraps=capture_cuda_graph if ON_GPU else replay.capture)
    for rows in ([2, 4], [0, 1]):
        with plain_forms():
            plain = bench.roll_out(rows, TOKENS, [], pace=DecodeSchedule())
        torch.cuda.empty_cache()  # the first batch's cache is then no longer mapped
        assert bench.roll_out(rows, TOKENS, [], pace=DecodeSchedule(16, 8, 256, capture)) == plain
    assert capture.call_count == 1 or bench.family.has_recurrent_state
    assert not Replayer.failed


def test_in_16_bits_the_student_and_the_teacher_get_the_same_states(bench_on_device):
    bench = bench_on_device("qwen3")
    arguments = bench.model.to(HALF), bench.family, bench.prompts, [[5, 6, 7]] * 6, bench.features
    students = completion_states(*arguments)
    with torch.no_grad():
        assert torch.equal(students, completion_states(*arguments))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_in_16_bits_a_shared_prompt_gives_the_states_and_gradient_of_each_row_alone(bench_on_device, family):
    bench, replies = bench_on_device(family), [list(range(5, 90)), [5, 6, 7], [8, 9]]

    def states_and_gradient(batches):
        with torch.autocast(DEVICE.type, HALF):
            passes = [(bench.model, bench.family, [bench.prompts[1]] * len(own), own) for own in batches]
            states = torch.cat([completion_states(*each, bench.features) for each in passes]).float()
        return states, *torch.autograd.grad(states[:, 0].sum(), bench.model.get_input_embeddings().weight)

    shared, alone = states_and_gradient([replies]), states_and_gradient([[reply] for reply in replies])
    for found, expected in zip(shared, alone, strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()


def loss_and_gradients(divergence, is_taught):
    random = random_source(DEVICE, HALF)
    inputs = random(1000 if ON_GPU else 9, 64).requires_grad_(), (random(VOCABULARY, 64) / 4).requires_grad_()
    teacher = Scores(inputs[0].detach() + is_taught * random(*inputs[0].shape), inputs[1].detach())
    tokens, term = torch.zeros(len(inputs[0]), device=DEVICE).long(), DivergenceTerm(teacher, Objective(divergence))
    total = chunked_loss(Scores(*inputs), tokens, [term], HALF, temperature=0.7, banned=[5]).total
    return total, *torch.autograd.grad(total, inputs)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_the_fused_loss_is_the_plain_one_and_exactly_zero_for_equal_distributions(divergence):
    assert not any(each.any() for each in loss_and_gradients(divergence, is_taught=False))
    with plain_forms():
        plain = loss_and_gradients(divergence, is_taught=True)
    for found, expected in zip(loss_and_gradients(divergence, is_taught=True), plain, strict=True):
        assert (found - expected).float().norm() < 0.02 * expected.float().norm()
