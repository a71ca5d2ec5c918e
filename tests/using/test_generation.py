"""Answers are those of transformers' `generate`, a row at a time, in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from engine_kit import CPU, chats, subject
from truetune.doctor.agreement import FLOORS, Gap
from truetune.engine import predictor as predictors
from truetune.engine.folding import Folding
from truetune.engine.generation import Answer
from truetune.engine.predictor import Predictor
from truetune.training.using.proof import (
    speed_up_answers,
    speed_up_layers,
    speed_up_losses,
    speed_up_turns,
)

STOPS = list(range(3, 30))
"""So many that a random model's answers end at different steps."""
RECURRENT = {"mamba": {"state_size": 4}, "lfm2": {}, "qwen3_5_text": {}}


def ready(family="llama", stops=STOPS, **changes):
    predictor = Predictor(tiny.model(family, **changes), CPU, stops)
    predictor.make_ready(100)
    return predictor


def asked(cap=8):
    """Prompts that share a prefix. One is given twice, and one is the start of another."""
    prompts = [row.ids for row in chats(4)]
    return [Answer(prompt, cap) for prompt in [*prompts, prompts[0], prompts[1][:-2]]]


def stock(predictor, answer):
    ids = torch.tensor(answer.prompt, dtype=torch.long)[None]
    settings = {"max_new_tokens": answer.cap, "eos_token_id": predictor.stops or None}
    whole = predictor.model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return whole[0, ids.shape[1] :].tolist()


def assert_stock_answers(predictor, answers):
    predictor.generate(answers)
    assert [a.tokens for a in answers] == [stock(predictor, a) for a in answers]


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "mamba"])
def test_every_family_answers_as_stock_generate_does(family):
    predictor, answers = ready(family, **RECURRENT.get(family, {})), asked()
    speed_up_answers(predictor, answers)
    assert predictor.way == ("padded" if family in RECURRENT else "shared")
    assert_stock_answers(predictor, answers)
    speed_up_turns(predictor, answers[0])
    assert predictor.turn_way == ("alone" if family in RECURRENT else "continued")
    predictor.generate(again := asked()[2:], predictor.turn_way)
    assert [a.tokens for a in again] == [a.tokens for a in answers[2:]]


def adapted(family="llama"):
    predictor = Predictor(subject(family)[0], CPU, STOPS)
    predictor.make_ready(100)
    return predictor


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "phi3"])
@pytest.mark.parametrize("way", ["shared", "alone"])
def test_a_folded_adapter_answers_as_stock_generate_does(family, way):
    predictor = adapted(family)
    speed_up_layers(predictor, asked())
    assert predictor.folds
    predictor.way = way
    assert_stock_answers(predictor, asked())


@pytest.mark.parametrize(
    "change", [(Folding, "refresh", lambda _: None), (type(CPU), "free_memory", lambda _: 10**5)]
)
def test_a_folding_that_is_wrong_or_too_large_is_left_out(monkeypatch, change):
    monkeypatch.setattr(*change)
    predictor = adapted()
    speed_up_layers(predictor, asked())
    assert predictor.folds is False
    assert_stock_answers(predictor, asked())


def test_generating_in_bf16_leaves_onednn_as_it_was():
    predictor = Predictor(tiny.model().bfloat16(), replace(CPU, precision="bf16"), [])
    predictor.make_ready(100)
    predictor.generate([answer := asked()[0]])
    assert len(answer.tokens) == answer.cap and torch.backends.mkldnn.enabled


@pytest.mark.parametrize("wrong_at", [None, 0, 2])
@pytest.mark.parametrize("gives_up", [False, True])
def test_guesses_along_a_true_answer_settle_it_as_generating_would(wrong_at, gives_up):
    predictor, prompt = ready(stops=[]), chats(1)[0].ids
    true = stock(predictor, Answer(prompt, 5))
    assert true[-1] not in true[:-1]
    predictor.stops = true[-1:]
    if wrong_at is not None:
        true[wrong_at] += 1
    rows = [*chats(3, seed=1), Answer(prompt, 0).as_row(true)]
    speed_up_losses(predictor, rows)
    guesses = predictor.losses_and_guesses(rows)[1][-5:].tolist()
    followed, generated = (
        Answer(prompt, 9, lambda said: gives_up and said != true[: len(said)]) for _ in range(2)
    )
    predictor.generate([generated])
    settled = followed.follow(guesses, true[:-1], predictor.stops)
    assert settled == (gives_up or wrong_at is None)
    assert followed.tokens == (generated.tokens if settled else [])
    assert followed.stopped == (settled and generated.stopped)


@pytest.mark.parametrize("way", ["shared", "padded", "alone", "continued"])
def test_each_answer_keeps_its_own_cap_over_several_batches(way, monkeypatch):
    monkeypatch.setitem(predictors.MOST_ROWS, "cpu", 3)
    predictor = ready("mistral", stops=[], eos_token_id=None)
    predictor.way = way
    lone = Answer(np.array([7], np.int32), 40)  # shares nothing, and outgrows the spare columns
    answers = [*asked(cap=1)[:2], lone, *asked(cap=5)[2:]]
    assert_stock_answers(predictor, answers)
    assert [len(answer.tokens) for answer in answers] == [1, 1, 40, 5, 5, 5, 5]
    assert all(answer.cut_off for answer in answers)


def test_a_shared_prompt_is_computed_once():
    predictor, counts = ready(), []
    predictor.way = "shared"
    embeddings = predictor.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    predictor.generate([Answer(np.array([*range(40, 90), n], np.int32), 1) for n in range(10)])
    assert counts == [50 + 10]


def test_batches_shrink_to_the_free_memory(monkeypatch):
    predictor, sizes = ready(), []
    monkeypatch.setattr(
        predictors, "generate_shared", lambda _, batch, __: sizes.append(len(batch))
    )
    monkeypatch.setattr(type(CPU), "free_memory", lambda _: 1)
    predictor.generate(asked(), "shared")
    assert sizes == [1] * 6


def test_a_batch_that_runs_out_of_memory_is_halved():
    def refuse(_, args):
        if args[0].shape == (6, 1):  # once the whole batch has its first tokens
            raise torch.OutOfMemoryError

    predictor = ready(stops=[], eos_token_id=None)
    predictor.way = "padded"
    predictor.model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert_stock_answers(predictor, asked(cap=3))


def test_losses_compute_a_shared_prompt_once():
    predictor, counts, rows = ready(), [], chats(40, prompt=90)
    speed_up_losses(predictor, rows)
    embeddings = predictor.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        losses = predictor.losses(rows)
    assert sum(counts) <= sum(len(row.ids) for row in rows) - 39 * 90
    assert losses == pytest.approx(predictor.losses(rows, predictor.plain_path()), abs=1e-5)


def test_a_checkpoints_sampling_settings_do_not_apply():
    predictor, plain, penalised = ready(), asked(), asked()
    predictor.generate(plain, "padded")
    predictor.model.generation_config.update(do_sample=True, repetition_penalty=9.0)
    predictor.generate(penalised, "padded")
    assert [answer.tokens for answer in penalised] == [answer.tokens for answer in plain]


def mix(_, __, output):
    return output + output.roll(1, 1) * (torch.arange(output.shape[1]) > 0)[:, None]


def test_the_proofs_turn_down_a_model_whose_rows_leak():
    predictor = ready()
    predictor.model.model.layers[0].mlp.register_forward_hook(mix)
    speed_up_answers(predictor, asked())
    speed_up_losses(predictor, chats())
    assert (predictor.way, type(predictor.path).__name__) == ("alone", "PlainPath")


def test_an_interrupted_turn_leaves_nothing_stale():
    def interrupt(_):
        raise KeyboardInterrupt

    predictor, (first, second, *_) = ready(stops=[], eos_token_id=None), asked()
    predictor.way = "continued"
    predictor.generate([first])
    with pytest.raises(KeyboardInterrupt):
        predictor.generate([replace(second, enough=interrupt)])
    assert_stock_answers(predictor, asked()[:1])


@pytest.mark.parametrize(("leak", "taken"), [(0, "shared _Guessing"), (1, "alone PlainPath")])
def test_16_bits_are_allowed_the_models_own_noise_and_no_more(monkeypatch, leak, taken):
    monkeypatch.setitem(FLOORS, "bf16", Gap(1e-6))  # a real model's noise is about at the floor
    model = tiny.model(initializer_range=0.5, num_hidden_layers=4).bfloat16()
    predictor = Predictor(model, replace(CPU, precision="bf16"), STOPS)
    predictor.make_ready(100)
    if leak:
        model.model.layers[0].mlp.register_forward_hook(mix)
    speed_up_answers(predictor, asked())
    speed_up_losses(predictor, chats())
    assert f"{predictor.way} {type(predictor.path).__name__}" == taken
