"""Drafts change the number of passes, and never the distribution of the text."""

import dataclasses
import itertools
import math
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from scipy.stats import chisquare

from mlx_commit.decoding import BatchSampler, ModelDrafter, Sampling, Stopping, decode_tokens
from tests.decoding.sampler.test_sampler import EVERY_OPTION, SAMPLINGS
from tests.decoding.toys import VOCAB, Recorded, digits, host_reads, markov

STATES, LENGTH, PROMPT = 4, 3, (1, 0)
TARGET, DRAFTER = np.random.default_rng(0).normal(0, 0.9, (2, STATES, STATES)).astype(np.float32)
PATTERN = "[01][0-3]2|2[1-3]|3[02][013]"  # One branch ends early.
OPTIONS = {
    "plain": {},
    "temperature": {"temperature": 0.6},
    "softcap": {"softcap": 1.0, "logit_bias": {1: 1.0}},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.3},
    "suppress_ids": {"suppress_ids": (2,)},
    "logit_bias": {"logit_bias": {0: 1.0, 3: -1.0}},
    "repetition": {"repetition_penalty": 3.0, "repetition_window": 2},
    "presence": {"presence_penalty": 1.5},
    "frequency": {"frequency_penalty": 1.0},
    "grammar": {"grammar": digits(PATTERN)},
}
FITS, MISFITS = 1e-4, 1e-7


def chances(sampling, output):
    """The next token's distribution, in float64 and with none of the package's code."""
    text, tokens = (*PROMPT, *output), np.arange(STATES)
    x = TARGET[text[-1]].astype(np.float64)
    if sampling.softcap:
        x = sampling.softcap * np.tanh(x / sampling.softcap)
    x += [(sampling.logit_bias or {}).get(token, 0) for token in tokens]
    penalty = np.where(
        np.isin(tokens, text[-sampling.repetition_window :]), sampling.repetition_penalty or 1, 1
    )
    x = np.where(x < 0, x * penalty, x / penalty)
    counts = np.array([output.count(token) for token in tokens])
    x -= (counts > 0) * sampling.presence_penalty + counts * sampling.frequency_penalty
    p = np.exp(x / sampling.temperature) * ~np.isin(tokens, sampling.suppress_ids)
    if sampling.grammar:
        texts = [
            each for n in (2, 3) for each in itertools.product(tokens, repeat=n) if is_whole(each)
        ]
        p *= [
            any(each[: len(output) + 1] == (*output, token) for each in texts) for token in tokens
        ]
    p *= p >= np.sort(p)[-(sampling.top_k or STATES)]
    better = np.array([p[p > own].sum() for own in p])
    p *= (better < (sampling.top_p or 2) * p.sum()) & (p >= (sampling.min_p or 0) * p.max())
    return p / p.sum()


def is_whole(output):
    return re.fullmatch(PATTERN, "".join(map(str, output)))


def distribution(sampling, stop_ids=(), output=()):
    if (
        len(output) == LENGTH
        or set(output) & set(stop_ids)
        or (sampling.grammar and is_whole(output))
    ):
        return {output: 1.0}
    return {
        text: p * later
        for token, p in enumerate(chances(sampling, output))
        if p
        for text, later in distribution(sampling, stop_ids, (*output, token)).items()
    }


def p_value(texts, expected):
    """Of a chi-square test, in which the rare texts share a bin."""
    counts = Counter(texts)
    assert counts.keys() <= expected.keys()
    ordered = sorted(expected, key=expected.get)
    rare = max(sum(expected[text] * len(texts) < 8 for text in ordered), 1)
    bins = [ordered[:rare], *([text] for text in ordered[rare:])]
    seen = [sum(counts[text] for text in each) for each in bins]
    return chisquare(seen, [sum(map(expected.get, each)) * len(texts) for each in bins]).pvalue


def engine(samplings, drafts=2, drafter=DRAFTER, drawn_from=None):
    """Each row's first tokens, from a batch that drafts and verifies until all have enough."""
    sampler = BatchSampler()
    texts = {sampler.add(sampling, PROMPT): () for sampling in samplings}
    while rows := sampler.rows:
        ids = mx.array([[(*PROMPT, *texts[row])[-1]] for row in rows])
        for count in range(drafts):
            logits = mx.array(drafter if drawn_from is None else drawn_from)[ids[:, -1]]
            drawn = sampler.draft(logits, ids[:, 1:] if count else None)
            ids = mx.concatenate([ids, drawn[:, None]], axis=1)
        token_ids, lengths = sampler.verify(
            mx.array(TARGET)[ids], ids[:, 1:], mx.array(drafter)[ids[:, :-1]]
        )
        for row, tokens, length in zip(rows, token_ids.tolist(), lengths.tolist(), strict=True):
            texts[row] += tuple(tokens[:length])
            if len(texts[row]) >= LENGTH or sampler.is_complete(row):
                sampler.remove(row)
    return [text[:LENGTH] for text in texts.values()]


def seeded(sampling, count):
    return [dataclasses.replace(sampling, seed=seed) for seed in range(count)]


def sampling_with(name):
    return Sampling(**{"temperature": 1.0} | OPTIONS[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_a_batch_follows_the_target_under_each_option(name):
    sampling = sampling_with(name)
    assert p_value(engine(seeded(sampling, 3000)), distribution(sampling)) > FITS


def test_a_drafter_may_lack_a_token():
    texts = engine(seeded(Sampling(1.0), 3000), drafts=3, drafter=DRAFTER[:, :3])
    assert p_value(texts, distribution(Sampling(1.0))) > FITS


def test_a_planted_bias_is_caught():
    """The drafts come from another distribution than the verifier is told."""
    biased = DRAFTER + np.float32([0.7, 0, 0, 0])
    texts = engine(seeded(Sampling(1.0), 3000), drawn_from=biased)
    assert p_value(texts, distribution(Sampling(1.0))) < MISFITS


def chain(table):
    """A model with a token for each of the table's columns. It raises if it is given another."""
    table = np.pad(table, [(0, max(table.shape[1] - len(table), 0)), (0, 0)])[: table.shape[1]]
    return lambda token_ids, count: mx.array(table[list(token_ids)][-count:])


@pytest.mark.parametrize(
    ("sampling", "stop_ids", "drafter"),
    [
        (
            Sampling(
                0.8,
                top_p=0.95,
                repetition_penalty=2,
                logit_bias={2: 0.5},
                presence_penalty=0.5,
                frequency_penalty=0.5,
            ),
            (3,),
            DRAFTER[:, :3],
        ),
        (sampling_with("grammar"), (), np.pad(DRAFTER, [(0, 0), (0, 2)])),
    ],
    ids=["all options and a smaller vocabulary", "a grammar and a larger one"],
)
def test_the_loop_follows_the_target(sampling, stop_ids, drafter):
    model, stopping, drafter = (
        chain(TARGET),
        Stopping(LENGTH, stop_ids),
        ModelDrafter(chain(drafter)),
    )
    model.vocab_size = STATES  # so that the first pass has drafts too
    results = [
        decode_tokens(model, PROMPT, stopping, sampling=each, drafter=drafter).finish().result
        for each in seeded(sampling, 600)
    ]
    assert p_value([tuple(r.token_ids) for r in results], distribution(sampling, stop_ids)) > FITS
    assert sum(r.tokens_per_pass for r in results) > 1.3 * len(results)
    for result in results[:20]:
        steps = itertools.pairwise((PROMPT[-1], *result.token_ids))
        own = [TARGET[a, b] - math.log(np.exp(TARGET[a]).sum()) for a, b in steps]
        assert result.logprobs == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("vocab", [2, 9])
def test_neither_model_reads_a_token_that_it_lacks(vocab):
    drafter = ModelDrafter(chain(np.tile(np.arange(vocab, dtype=np.float32), (vocab, 1))))
    sampling = Sampling(logit_bias={3: 9})
    decoding = decode_tokens(chain(TARGET), PROMPT, Stopping(9), sampling=sampling, drafter=drafter)
    assert decoding.finish().result.token_ids == [3] * 9


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_greedy_tokens_and_figures_are_those_of_plain_decoding(sampling):
    def run(**drafter):
        greedy = dataclasses.replace(sampling, temperature=0)
        return (
            decode_tokens(markov(0), (1,), Stopping(30), sampling=greedy, **drafter).finish().result
        )

    def similar(token_ids, count):
        return markov(0)(token_ids, count) + markov(1, scale=1.5)(token_ids, count)

    plain, drafted = run(), run(drafter=ModelDrafter(similar, 4))
    assert (drafted.token_ids, drafted.stop_reason) == (plain.token_ids, plain.stop_reason)
    assert drafted.confidence + drafted.logprobs == pytest.approx(
        plain.confidence + plain.logprobs, abs=1e-5
    )
    assert drafted.top_logprobs == plain.top_logprobs
    assert drafted.forward_passes < plain.forward_passes


def test_a_drafter_with_unusable_logits_costs_only_passes():
    model, drafter = Recorded(markov(0)), ModelDrafter(lambda _, n: mx.full((n, VOCAB), math.nan))
    decoding = decode_tokens(model, (1,), Stopping(5), sampling=Sampling(1.0), drafter=drafter)
    assert [step.length for step in decoding] == [1] * 5
    assert min(min(token_ids) for token_ids, _ in model.calls) >= 0


def test_a_row_is_verified_as_it_is_alone_and_nothing_waits():
    samplings = [*SAMPLINGS[:-1], Sampling(1.0, top_k=1)]
    logits = mx.random.normal((3, len(samplings), 7, VOCAB), key=mx.random.key(0))

    def rounds(places):
        sampler = BatchSampler()
        for place in places:
            sampler.add(samplings[place], (1, 2))
        for each in logits[:, mx.array(places)]:
            target, drafter, drafts = each[:, :4], each[:, :3] + each[:, 4:] / 2, None
            for position in range(3):
                drawn = sampler.draft(drafter[:, position], drafts)[:, None]
                drafts = drawn if drafts is None else mx.concatenate([drafts, drawn], axis=1)
            yield sampler.verify(target, drafts, drafter)

    def texts(verified, place):
        return [ids[place].tolist()[: lengths[place].item()] for ids, lengths in verified]

    alone = [texts(rounds([place]), 0) for place in range(len(samplings))]
    with host_reads() as reads:
        together = list(rounds([*range(len(samplings))]))
    assert reads == []
    assert [texts(together, place) for place in range(len(samplings))] == alone


def test_drafts_without_logits_give_the_tokens_of_plain_steps():
    model, sampler, limit = markov(0, scale=2.0), BatchSampler(), 12
    texts = {sampler.add(sampling, (1,)): [1] for sampling in SAMPLINGS}
    plain = [
        [1, *decode_tokens(model, (1,), Stopping(limit), sampling=each).finish().result.token_ids]
        for each in SAMPLINGS
    ]
    while rows := sampler.rows:
        drafts = [[*[*plain[row][len(texts[row]) :], 0, 0][:2], row] for row in rows]
        logits = [model((*texts[row], *ids), 4) for row, ids in zip(rows, drafts, strict=True)]
        room = mx.array([len(plain[row]) - len(texts[row]) for row in rows])
        token_ids, lengths = sampler.verify(mx.stack(logits), mx.array(drafts), max_length=room)
        assert mx.all(lengths >= mx.minimum(room, 3))
        for row, ids, length in zip(rows, token_ids.tolist(), lengths.tolist(), strict=True):
            texts[row] += ids[:length]
            if len(texts[row]) == len(plain[row]):
                sampler.remove(row)
    assert list(texts.values()) == plain


@pytest.mark.only_on("fallback")
def test_the_launches_do_not_grow_with_the_batch(backend):
    def launches(rows):
        sampler = BatchSampler()
        for row in range(rows):
            sampler.add(dataclasses.replace(EVERY_OPTION, top_k=2 + row), (row,))
        backend.launches.clear()
        logits = mx.zeros((rows, 3, VOCAB))
        sampler(logits[:, 0])
        sampler.verify(logits, mx.ones((rows, 2), mx.int32), logits[:, 1:])
        return list(backend.launches)

    assert launches(1) == launches(8)


def test_a_grammar_leaves_the_other_rows_a_larger_drafters_tokens():
    def lengths(*neighbours):
        sampler = BatchSampler()
        for sampling in *seeded(Sampling(1.0), 40), *neighbours:
            sampler.add(sampling)
        rows = len(sampler.rows)
        target, drafter = mx.zeros((rows, 2, VOCAB)), mx.zeros((rows, 1, 100))
        target[..., 0] = 3
        return sampler.verify(target, mx.ones((rows, 1), mx.int32), drafter).lengths.tolist()[:40]

    assert lengths(Sampling(grammar=digits("[0-9]+"))) == lengths() == [2] * 40


@pytest.mark.parametrize("draft_logits", [None, mx.zeros((1, 2, VOCAB))])
@pytest.mark.parametrize(("max_length", "length"), [(0, 0), (2, 2), (2**40, 3)])
def test_verify_keeps_to_max_length(draft_logits, max_length, length):
    sampler, drafts = BatchSampler(), mx.zeros((1, 2), mx.int32)
    sampler.add()
    verified = sampler.verify(mx.zeros((1, 3, VOCAB)), drafts, draft_logits, max_length=max_length)
    assert verified.lengths.tolist() == [length]
