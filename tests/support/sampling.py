"""Samplers as plain functions from prompts to completions, and ways to stand in for the built-in one."""

from unittest import mock

from open_r1_video.generation import sampler as built_in
from open_r1_video.generation.interface import Reply, Request
from open_r1_video.generation.sampler import BuiltInSampler


def complete(sampler, prompts, features, draws=None, **options):
    """The sampler's replies, in the prompts' order."""
    requests = [Request(*pair) for pair in zip(prompts, draws or [None] * len(prompts), strict=True)]
    return sorted(sampler(requests, features, **options))


def roll_out(model, family, prompts, features, pace=None, **options):
    """The built-in sampler's completions."""
    return [reply.ids for reply in complete(BuiltInSampler(model, family, schedule=pace), prompts, features, **options)]


def as_sampler(function, model, family):
    """`function` is called as `roll_out` is."""

    def sampler(requests, features, **options):
        prompts, draws = [each.prompt for each in requests], [each.draws for each in requests]
        completions = function(model, family, prompts, features, draws=draws, **options) if requests else []
        return (Reply(number, ids) for number, ids in enumerate(completions))

    return sampler


def replace_sampler(module, function):
    """Have `function` answer wherever `module` would use the built-in sampler."""
    return mock.patch.object(module, "BuiltInSampler", lambda model, family, *_: as_sampler(function, model, family))


def counted_batches():
    """A call's `args[2]` are one batch's prompts."""
    return mock.patch.object(built_in, "_prefill", wraps=built_in._prefill)
