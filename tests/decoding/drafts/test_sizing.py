"""A lookup's drafts are as long as is worth their time. The clock here is the model's own."""

import gc
import random
import statistics
import time
import weakref
from unittest import mock

import mlx.core as mx
import pytest

from mlx_commit.decoding import PromptLookup, Sampling, Stopping, decode_tokens
from mlx_commit.decoding.drafts import sizing
from mlx_commit.decoding.drafts.lookup import Guess, Guesser, Rates
from mlx_commit.decoding.sampler.parsers import Parser
from tests.decoding.toys import digits, markov

VOCAB = 200
SOURCE = random.Random(0).choices(range(VOCAB), k=600)
EDITED = [7 if place % 60 == 59 else token for place, token in enumerate(SOURCE)]
UNRELATED = random.Random(1).choices(range(12), k=600)
COSTS = {
    "flat": lambda n: 1 + n / 100,
    "a step": lambda n: 1 + (n - 1) / 20 if n < 4 else 4.5 * max(n / 32, 1),
    "linear": lambda n: n,
    "steep": lambda n: n**1.3,
}


class Reciter:
    """Says the source again as `answer`. Each pass moves the clock on by its cost."""

    def __init__(self, answer, cost, monkeypatch):
        self.text, self.cost, self.now, self.widths = [*SOURCE, *answer, 0], cost, 0.0, []
        me = weakref.proxy(self)
        monkeypatch.setattr(time, "perf_counter", lambda: me.now)

    def __call__(self, token_ids, count):
        self.now += self.cost(count)
        self.widths.append(count)
        wanted = self.text[len(token_ids) - count + 1 : len(token_ids) + 1]
        return 30.0 * (mx.array(wanted)[:, None] == mx.arange(VOCAB))

    def gain(self, **options):
        start, answer, self.widths = self.now, self.text[len(SOURCE) : -1], []
        decoding = decode_tokens(
            self, SOURCE, Stopping(len(answer)), drafter=PromptLookup(), **options
        )
        assert decoding.finish().result.token_ids == answer
        return len(answer) / (self.now - start)


@pytest.mark.parametrize(("name", "least"), [("flat", 12), ("a step", 3)])
def test_measured_costs_come_near_told_ones(name, least, monkeypatch):
    def gain_after_learning(**options):
        model = Reciter(EDITED, COSTS[name], monkeypatch)
        return statistics.harmonic_mean([model.gain(**options) for _ in range(10)][4:])

    told_gain, measured_gain = gain_after_learning(pass_cost=COSTS[name]), gain_after_learning()
    assert told_gain > least
    assert measured_gain > 0.95 * told_gain


@pytest.mark.parametrize("name", ["linear", "steep"])
@pytest.mark.parametrize("answer", [EDITED, UNRELATED], ids=["an edit", "noise"])
def test_where_drafts_cannot_pay_little_is_lost(name, answer, monkeypatch):
    model = Reciter(answer, COSTS[name], monkeypatch)
    assert model.gain() > 0.97
    assert model.gain(pass_cost=COSTS[name]) == pytest.approx(1)


def test_a_draft_is_very_short_or_very_long_where_costs_have_a_step():
    sizer = sizing.Sizer(None, COSTS["a step"])

    def width(chance):
        return sizer.width([Guess([0] * 63, [chance**n for n in range(1, 64)])], 0)

    assert [width(chance) for chance in (0.01, 0.6, 0.98)] == [1, 3, 32]


def test_a_slow_first_pass_of_each_width_is_forgiven(monkeypatch):
    seen = set()

    def compiling(width):
        return COSTS["flat"](width) + (0 if width in seen else seen.add(width) or 100)

    model = Reciter(EDITED, compiling, monkeypatch)
    model.gain()
    assert len(model.widths) < 80


def test_costs_that_change_are_learnt_again(monkeypatch):
    model = Reciter(EDITED, COSTS["flat"], monkeypatch)
    model.gain()
    model.cost = COSTS["steep"]
    assert [model.gain() for _ in range(3)][-1] > 0.97
    model.cost = COSTS["flat"]
    assert [model.gain() for _ in range(2)][-1] > 10


@pytest.mark.parametrize("is_told", [False, True])
def test_a_dear_rollback_shortens_the_drafts(is_told, monkeypatch):
    def guesses_sent(rereads):
        model = Reciter(UNRELATED, COSTS["flat"], monkeypatch)
        model.rereads = rereads
        model.rewind = lambda _: setattr(model, "now", model.now + rereads)
        model.gain(pass_cost=COSTS["flat"] if is_told else None)
        return sum(model.widths) - len(model.widths)

    assert guesses_sent(True) < guesses_sent(False) / 5


def test_a_seeded_request_depends_on_no_clock_and_no_other_request(monkeypatch):
    def widths(cost, before):
        model = Reciter(UNRELATED, cost, monkeypatch)
        for _ in range(before):
            model.gain()
        model.text = [*SOURCE, *EDITED, 0]
        model.gain(sampling=Sampling(seed=0))
        return model.widths

    first = widths(COSTS["flat"], 0)
    assert first == widths(COSTS["steep"], 1)
    assert max(first) > 16


def test_costs_stay_with_the_model_and_do_not_keep_it_alive(monkeypatch):
    model = Reciter(EDITED, COSTS["flat"], monkeypatch)
    model.gain()
    first_passes = model.widths[:4]
    model.gain()
    assert sum(model.widths[:4]) > sum(first_passes)
    monkeypatch.undo()
    key, reference = id(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert key not in sizing._experience


@pytest.mark.parametrize("options", [{}, {"pass_cost": COSTS["linear"]}], ids=["measured", "told"])
def test_passes_without_a_draft_stay_queued_ahead(options, monkeypatch):
    model = Reciter(EDITED, COSTS["linear"], monkeypatch)
    model.reads_views = True
    decoding = decode_tokens(model, SOURCE, Stopping(500), drafter=PromptLookup(), **options)
    ahead = [len(model.widths) > step.number for step in decoding if step.reason == "next"]
    assert sum(ahead) > 0.9 * len(ahead)


def test_tokens_that_a_grammar_forces_are_drafted():
    sampling = Sampling(grammar=digits("[12]0123456789[34]"))
    decoding = decode_tokens(
        markov(0),
        (1,),
        Stopping(),
        sampling=sampling,
        drafter=PromptLookup(),
        pass_cost=lambda n: n**0.5,
    )
    assert [step.length for step in decoding] == [1, 11]


def test_the_chances_are_calibrated():
    source, rates = random.Random(0), Rates()
    text = [token if source.random() < 0.9 else 0 for _ in range(8) for token in SOURCE]
    guesser, pairs = Guesser((), rates), []
    for token in text:
        if (guess := guesser.guess(1)).token_ids:
            pairs.append((guess.chances[0], guess.token_ids[0] == token))
        guesser.extend([token])
    for low, high in (0, 0.3), (0.7, 1):
        promised, kept = zip(*(pair for pair in pairs if low <= pair[0] < high), strict=True)
        assert sum(promised) / len(kept) == pytest.approx(sum(kept) / len(kept), abs=0.07)


@pytest.mark.parametrize("cost", [3, lambda _: 0, lambda _: "dear", lambda _: float("nan")])
def test_a_bad_cost_is_named(cost):
    with pytest.raises(ValueError, match="pass_cost"):
        decode_tokens(
            markov(0), (1, 2, 1), Stopping(9), drafter=PromptLookup(), pass_cost=cost
        ).finish()


@pytest.mark.parametrize("building", [0.4, 0.5, 0.6])
def test_drafts_are_tried_where_building_a_pass_is_half_its_time(building):
    """A queued pass then takes half as long as one that waits, which no draft of one makes up."""
    sizer, guess = sizing.Sizer(None), Guess([0] * 63, [0.98**n for n in range(1, 64)])
    for _ in range(12):
        width = sizer.width([guess], 0)
        sizer.learn(width, building + (1 - building) * COSTS["flat"](width), building, None)
    assert width > 16


def test_forced_tokens_that_are_not_sent_are_found_once():
    forced = [*range(10)] * 4
    sampling = Sampling(grammar=digits("".join(map(str, forced))))
    options = {"sampling": sampling, "drafter": PromptLookup(), "pass_cost": COSTS["steep"]}
    with mock.patch.object(Parser, "take", autospec=True, side_effect=Parser.take) as take:
        assert (
            decode_tokens(markov(0), (1,), Stopping(), **options).finish().result.token_ids
            == forced
        )
    assert take.call_count <= 2 * len(forced)
