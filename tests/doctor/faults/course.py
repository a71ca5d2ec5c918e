"""Faults in a run's course: its rate, its schedule, its curve, its saves and resumes."""

from functools import partial

import torch
import transformers

import doctor_kit as kit
import tiny
from doctor.faults import fault
from doctor_kit import END, loop, rows


@fault("learning-rate-too-high", confirmed=True)
def rate_a_thousand_times_too_high(broken, folder):
    kit.trainer(folder, learning_rate=1.0 if broken else 1e-3, max_steps=10).train()


@fault("learning-rate-too-high", confirmed=True)
def adapter_thrashes_on_a_plateau(broken, folder):
    loop(kit.lora(), lr=1.0 if broken else 1e-2, steps=24)


def linear(warm_up, steps):
    schedule = transformers.get_linear_schedule_with_warmup
    return partial(schedule, num_warmup_steps=warm_up, num_training_steps=steps)


@fault("schedule-wrong")
def schedule_counts_epochs(broken, folder):
    loop(steps=12, schedule=linear(1, 3 if broken else 12))


@fault("schedule-wrong")
def schedule_counts_micro_batches(broken, folder):
    loop(steps=8, schedule=linear(1, 32 if broken else 8))


@fault("schedule-wrong")
def warm_up_outlasts_the_run(broken, folder):
    kit.trainer(folder, warmup_steps=100 if broken else 2, max_steps=8).train()


@fault("saved-model-differs")
def trained_head_left_out_of_the_adapter(broken, folder):
    model = kit.lora(modules_to_save=None if broken else ["lm_head"])
    if broken:
        model.get_output_embeddings().requires_grad_(True)
    loop(model)[0].save_pretrained(folder)


@fault("saved-model-differs", confirmed=True)
def base_saved_with_the_adapter_inside(broken, folder):
    model, _ = loop(kit.lora(), lr=1e-2)
    (model.get_base_model() if broken else model.merge_and_unload()).save_pretrained(folder)


@fault("resume-incomplete")
def checkpoint_holds_only_weights(broken, folder):
    kit.trainer(folder, save_strategy="steps", save_steps=3, save_only_model=broken).train()
    kit.trainer(folder).train(resume_from_checkpoint=str(folder / "checkpoint-3"))


@fault("resume-incomplete")
def optimiser_state_is_never_loaded(broken, folder):
    model = tiny.model()
    first = torch.optim.AdamW(model.parameters())
    loop(model, optimizer=first, steps=3)
    checkpoint = {"optimizer": first.state_dict()}
    model = tiny.model()
    second = torch.optim.AdamW(model.parameters())
    if not broken:
        second.load_state_dict(checkpoint["optimizer"])
    loop(model, optimizer=second, steps=3)


@fault("loss-not-finite")
def logarithm_of_zero(broken, folder):
    def loss(model, batch):
        return model(**batch).loss - torch.tensor(0.0 if broken else 1.0).log()

    loop(loss=loss)


@fault("loss-zero")
def one_answer_learnt_by_heart(broken, folder):
    model = tiny.model()
    model.lm_head = torch.nn.Linear(32, tiny.VOCAB)
    model.lm_head.bias.data[END] = 100.0 * broken
    loop(model, [kit.row(prompt, "") for prompt, _ in kit.pairs()], steps=12)


@fault("loss-flat")
def rate_far_too_low(broken, folder):
    loop(kit.lora(), steps=24, lr=1e-7 if broken else 1e-2)


@fault("loss-spikes")
def weights_overwritten_in_mid_run(broken, folder):
    def after(model, step):
        if broken and step == 25:
            model.lm_head.weight.data.normal_(std=3)

    loop(steps=40, size=2, after=after)


@fault("overfitting")
def many_epochs_on_few_rows(broken, folder):
    kit.trainer(
        folder,
        data=rows(4 if broken else 160),
        held_out=rows(8, seed=1),
        max_steps=40,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        eval_strategy="steps",
        eval_steps=4,
    ).train()


@fault("dropout-wrong", fix="model.train()")
def left_in_evaluation_mode(broken, folder):
    loop(kit.lora(lora_dropout=0.1), after=lambda model, step: model.train(not broken))


@fault("schedule-wrong", fix="Make the scheduler after")
def schedule_belongs_to_an_earlier_optimiser(broken, folder):
    model = tiny.model()
    first, second = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    scheduler = linear(1, 8)(first if broken else second)
    loop(model, optimizer=second, steps=8, after=lambda model, step: scheduler.step())


@fault("resume-incomplete", fix="strict=True")
def weights_passed_over_at_the_resume(broken, folder):
    model = tiny.model()
    first = torch.optim.AdamW(model.parameters())
    weights = loop(model, optimizer=first, steps=3)[0].state_dict()
    checkpoint = {
        "model": {"module." * broken + name: values for name, values in weights.items()},
        "optimizer": first.state_dict(),
    }
    model = tiny.model()
    model.load_state_dict(checkpoint["model"], strict=False)
    second = torch.optim.AdamW(model.parameters())
    second.load_state_dict(checkpoint["optimizer"])
    loop(model, optimizer=second, steps=3)


@fault("saved-model-differs", fix="the model that was trained")
def only_the_untrained_model_is_saved(broken, folder):
    trained, _ = loop()
    tiny.model().save_pretrained(folder / "base")
    if not broken:
        torch.save(trained.state_dict(), folder / "trained.pt")


@fault("saved-model-differs", confirmed=True)
def adapter_unloaded_and_not_merged(broken, folder):
    model, _ = loop(kit.lora(), lr=1e-2)
    if not broken:
        model.merge_adapter()
    model.unload().save_pretrained(folder)
