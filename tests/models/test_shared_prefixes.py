"""A prefix that rows share is computed once, and gives what each row would get alone."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import fused, three_pass
from support.bench import Bench
from support.clips import r2_row, rows_about_few_videos
from support.rewards import low_ids
from support.runs import make_trainer
from support.tiny import ALL_FAMILIES, WITH_EXPERTS
from transformers import AutoModelForImageTextToText
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from open_r1_video.losses.routing import balance
from open_r1_video.models import packed_attention
from open_r1_video.models.hidden import encode_with_gradient, pack_rows, recording_routers, run_rows, with_completions
from open_r1_video.models.packing import MIN_SAVING, Segment, pack

# Rows made of a few long runs, so that many start alike, and some end inside others.
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 40, 700])), min_size=1, max_size=4)
ROWS = st.lists(RUNS.map(lambda runs: np.repeat(*zip(*runs, strict=True))[:, None]), min_size=1, max_size=12)

LONG = list(range(20, 90))  # longer than a chunk of the delta rule
# By the row of `rows_about_few_videos`: replies that are equal, part ways late or at once, or end inside another.
REPLIES = [(0, LONG), (4, LONG), (0, LONG), (1, [*LONG[:60], 5, 6]), (2, [7]), (3, LONG), (5, [8, 9]), (0, LONG[:50])]


@given(ROWS)
def test_packing_keeps_every_row_and_never_takes_more_memory(rows):
    packing = pack(rows)
    packed = np.concatenate([rows[row][start:end] for row, start, end, _ in packing.segments])
    for row, indices in zip(rows, packing.indices(), strict=True):
        assert np.array_equal(packed[indices], row)
    for number, (_, start, end, parent) in enumerate(packing.segments):
        assert start < end
        assert start == 0 if parent is None else parent < number and packing.segments[parent].end == start
    assert packing.memory_tokens() <= sum(map(len, rows))


def test_a_video_its_questions_and_their_replies_make_three_levels():
    rows = [np.repeat([0, question, reply], [200, 60, 9])[:, None] for question in (1, 2) for reply in (3, 4)]
    found = [(segment.length, segment.parent) for segment in pack(rows).segments]
    assert found == [(200, None), (60, 0), (9, 1), (9, 1), (60, 0), (9, 4), (9, 4)]


def test_rows_that_share_only_a_templates_start_lie_end_to_end():
    rows = [np.repeat([0, own], [MIN_SAVING // 2, 100])[:, None] for own in (1, 2)]
    assert pack(rows).segments == tuple(Segment(row, 0, len(rows[row]), None) for row in range(2))


def check_against_plain_passes(folder, media, output):
    bench = Bench(folder, rows_about_few_videos(), media, output, freeze_vision=False)
    model, family = bench.model, bench.family
    assert bench.examples[0].student.ids == bench.examples[4].student.ids
    rows, places = with_completions([bench.prompts[row] for row, _ in REPLIES], [reply for _, reply in REPLIES])
    pixels = {visual: frames for example in bench.examples for visual, frames in example.pixels.items()}
    features = encode_with_gradient(model, family, [visual for row in rows for visual in row.visuals], pixels)
    with recording_routers(model, family) as router_logits:
        states = run_rows(model, family, rows, features)
    assert len(states.hidden) < 0.6 * sum(map(len, rows))
    tokens = torch.tensor([token for _, reply in REPLIES for token in reply])
    losses = F.cross_entropy(model.lm_head(states.at(places)), tokens, reduction="none")
    routed = balance(router_logits, states.indices, 2).loss if router_logits else torch.zeros(len(rows))

    plain, logits, plain_routed = AutoModelForImageTextToText.from_pretrained(folder), [], []
    for row, reply in REPLIES:
        options = {"output_router_logits": True} if router_logits else {}
        output = plain(**three_pass.extended(bench.inputs(row), reply[:-1]), use_cache=False, **options)
        logits.append(output.logits[0, -len(reply) :])
        plain_routed.append(output.aux_loss if router_logits else torch.zeros(()))
    expected = F.cross_entropy(torch.cat(logits), tokens, reduction="none"), torch.stack(plain_routed)
    torch.testing.assert_close((losses, routed), expected, atol=5e-5, rtol=1e-5)
    gradients = []
    for each, parts in ((model, (losses, routed)), (plain, expected)):
        sum(part.mean() for part in parts).backward()
        gradients.append({name: p.grad for name, p in each.named_parameters() if p.grad is not None})
    torch.testing.assert_close(*gradients, atol=5e-6, rtol=1e-3)
    assert bool(router_logits) == bool(family.experts_per_token)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_losses_and_gradients_equal_those_of_each_row_alone(tiny, media, tmp_path, family):
    check_against_plain_passes(tiny(family), media, tmp_path)


@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.exhaustive
def test_they_do_with_the_fused_kernels_too(tiny, media, tmp_path, family):
    with fused.on_cpu():
        check_against_plain_passes(tiny(family), media, tmp_path)
        assert not fused.failed_kernels()


def test_equal_ids_at_other_positions_are_not_shared(tiny, media, tmp_path):
    bench = Bench(tiny(), [r2_row(0)], media, tmp_path)
    [row] = bench.prompts
    moved = type(row)(row.ids, row.positions + 1, row.is_visual, row.visuals)
    assert [len(pack_rows(bench.family, [row, other])[0]) for other in (row, moved)] == [len(row), 2 * len(row)]


def flash_attention(module, queries, keys, values, mask, *, dropout, scaling):
    """As flash-attn 2.1 and later, it aligns the causal mask with the last key."""
    mask = torch.ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - queries.shape[2])
    output = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scaling, enable_gqa=True)
    return output.transpose(1, 2), None


@pytest.mark.parametrize("way", ["sdpa", "sdpa as on a GPU", "flash_attention_2"])
def test_each_way_of_attending_equals_one_mask_over_the_packed_sequence(way):
    runs = ([50, 45, 1], [50, 45, 30], [50, 0, 80], [0, 0, 7])  # branches shorter and longer than their prefixes
    packing = pack([np.repeat([0, 1, 2 + row], own)[:, None] for row, own in enumerate(runs)])
    length, generator = 50 + 45 + 1 + 30 + 80 + 7, torch.Generator().manual_seed(0)
    states = [torch.randn(1, length, heads, 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.zeros(length, length, dtype=torch.bool)
    for row in packing.indices():
        mask[row[:, None], row] = torch.ones(len(row), len(row), dtype=torch.bool).tril()
    heads_first = (each.transpose(1, 2) for each in states)
    expected = F.scaled_dot_product_attention(*heads_first, mask, scale=0.2, enable_gqa=True).transpose(1, 2)

    config = SimpleNamespace(_attn_implementation=way.split()[0])
    module = SimpleNamespace(config=config, training=False, scaling=0.2, num_key_value_groups=2)
    with (
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, flash_attention_2=flash_attention),
        mock.patch.object(torch.Tensor, "is_cuda", True) if "GPU" in way else contextlib.nullcontext(),
    ):
        found = packed_attention.attention(module, packing.segments, *states)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), states) for each in (found, expected)))


@pytest.mark.parametrize(
    ("context", "uses_cache"), [("Yes.", True), ("It is the left one. " * 20, False)], ids=["cache", "packed"]
)
def test_a_groups_passes_read_its_prompt_once(tiny, media, tmp_path, context, uses_cache):
    row = {"prompt": "Which one does the hand take?", "video": "long.mp4", "teacher_context": context}
    settings = {"num_generations": 2, "reward_funcs": [low_ids], "distillation_weight": 1, "teacher": "live"}
    trainer = make_trainer(tiny(), [row], media, tmp_path, method="grpo", gradient_checkpointing=False, **settings)
    lengths, example = [], trainer.builder(trainer.train_dataset[0])
    for model in (trainer.weights.replica.model, trainer.model):
        layer = trainer.family.decoder(model).layers[0]
        layer.register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[:2].numel()))
    trainer.train()
    _, *teachers, reference, student = (length for length in lengths if length > 2)  # not the decoded tokens
    replies = 2 * trainer.args.max_completion_length
    assert reference == student <= len(example.student.ids) + replies
    assert sum(teachers) <= len(example.teacher.ids) + replies
    assert len(teachers) == (2 if uses_cache else 1)
