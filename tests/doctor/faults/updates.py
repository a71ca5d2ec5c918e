"""Faults on the way from the loss to the weights: precision, gradients and the optimiser."""

import copy
from functools import partial

import pytest
import torch

import doctor_kit as kit
import tiny
from doctor.faults import fault
from doctor_kit import collate, loop, rows, scaled


@fault("half-precision-weights", confirmed=True)
def adam_on_fp16_weights(broken, folder):
    loop(tiny.model().half() if broken else tiny.model())


@fault("half-precision-weights", crashes=True)
def scaler_meets_fp16_weights(broken, folder):
    loop(tiny.model().half() if broken else None, autocast=torch.float16, update=scaled())


@fault("activation-overflow", confirmed=True)
def large_activations_in_fp16(broken, folder):
    model = tiny.model()
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 1e3
    mlp.gate_proj.weight.data *= 1e3
    if broken:
        loop(model, autocast=torch.float16, update=scaled())
    else:
        loop(model, autocast=torch.bfloat16)


@fault("updates-lost")
def small_steps_on_bf16_weights(broken, folder):
    model = tiny.model().bfloat16() if broken else tiny.model()
    kit.trainer(folder, model, learning_rate=1e-5, bf16=True).train()


@fault("steps-skipped")
def loss_scale_never_settles(broken, folder):
    update = scaled(init_scale=2.0**60) if broken else scaled()
    loop(steps=12, autocast=torch.float16, update=update)


@fault("precision-conflict")
def launcher_and_script_disagree(broken, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_MIXED_PRECISION", "fp16" if broken else "bf16")
        kit.trainer(folder, bf16=True).train()


@fault("gradient-mismatch")
def gradient_never_cleared(broken, folder):
    def update(model, optimizer, loss):
        loss.backward()
        optimizer.step()

    loop(update=update if broken else kit.update)


@fault("gradient-mismatch")
def gradient_cleared_before_the_update(broken, folder):
    def update(model, optimizer, loss):
        loss.backward()
        optimizer.zero_grad()
        optimizer.step()

    loop(update=update if broken else kit.update)


@fault("gradient-mismatch")
def clipped_before_unscaling(broken, folder):
    loop(autocast=torch.float16, update=scaled(unscale=not broken))


@fault("no-gradient", crashes=True)
def adapter_loaded_for_inference(broken, folder):
    loop(kit.lora(inference_mode=broken))


@fault("no-gradient", fix="use_reentrant")
def reentrant_checkpoints_cut_the_adapter_off(broken, folder):
    model = kit.lora(modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": broken})
    model.disable_input_require_grads()
    loop(model)


@fault("weights-not-updated")
def optimiser_holds_another_copy(broken, folder):
    model = tiny.model()
    loop(model, optimizer=torch.optim.AdamW((tiny.model() if broken else model).parameters()))


@fault("weights-not-updated")
def optimiser_never_steps(broken, folder):
    loop(update=(lambda model, optimizer, loss: loss.backward()) if broken else kit.update)


@fault("optimizer-state-lost")
def optimiser_remade_at_each_step(broken, folder):
    def update(model, optimizer, loss):
        kit.update(model, torch.optim.AdamW(model.parameters()) if broken else optimizer, loss)

    loop(update=update)


@fault("gradient-mismatch")
def gradient_cleared_between_micro_batches(broken, folder):
    model, data = tiny.model(), rows()
    optimizer = torch.optim.AdamW(model.parameters())
    for start in range(0, 24, 4):
        batches = [collate(data[n : n + 2]) for n in (start, start + 2)]
        count = sum((batch["labels"] != -100).sum() for batch in batches)
        for index, batch in enumerate(batches):
            if broken or not index:
                optimizer.zero_grad()
            model(**batch, num_items_in_batch=count).loss.backward()
        optimizer.step()


@fault("no-gradient", fix="lora_alpha")
def adapter_with_an_alpha_of_zero(broken, folder):
    loop(kit.lora(lora_alpha=0 if broken else 8))


@fault("no-gradient", fix="lora_dropout")
def adapter_with_a_dropout_of_one(broken, folder):
    kit.trainer(folder, kit.lora(lora_dropout=1.0 if broken else 0.5)).train()


@fault("no-gradient", crashes=True, fix="unmerge_adapter")
def adapter_left_merged(broken, folder):
    def after(model, step):
        model.merge_adapter()
        if not broken:
            model.unmerge_adapter()

    loop(kit.lora(), after=after)


@fault("no-gradient", fix="no_grad")
def model_runs_without_gradients(broken, folder):
    def loss(model, batch):
        with torch.set_grad_enabled(not broken):
            return model(**batch).loss.requires_grad_()

    loop(loss=loss)


@fault("optimizer-setting", fix="adam_epsilon=1e-8")
def epsilon_dwarfs_the_gradient(broken, folder):
    kit.trainer(folder, adam_epsilon=10.0 if broken else 1e-4).train()


@fault("optimizer-setting", fix="weight_decay=0.1")
def decay_outweighs_the_gradient(broken, folder):
    loop(kit.lora(), optimizer=partial(torch.optim.AdamW, weight_decay=60 if broken else 1))


@fault("optimizer-setting", fix="maximize=True")
def optimiser_maximises(broken, folder):
    loop(optimizer=partial(torch.optim.AdamW, maximize=broken), steps=12)


@fault("optimizer-setting", fix="max_grad_norm=1.0")
def clipping_leaves_nothing(broken, folder):
    kit.trainer(folder, max_grad_norm=1e-12 if broken else 1e-3).train()


@fault("optimizer-setting", fix="betas")
def betas_swapped(broken, folder):
    loop(optimizer=partial(torch.optim.Adam, betas=(0.999, 0.9) if broken else (0.0, 0.9)))


def in_order(*names):
    def update(model, optimizer, loss):
        clip = partial(torch.nn.utils.clip_grad_norm_, model.parameters(), 1.0)
        actions = {"backward": loss.backward, "clip": clip}
        for name in names:
            (actions.get(name) or getattr(optimizer, name))()

    return update


@fault("gradient-mismatch", fix="then `optimizer.step()`")
def update_before_the_backward_pass(broken, folder):
    loop(update=in_order("zero_grad", *["backward", "step"][:: -1 if broken else 1]))


@fault("gradient-mismatch", fix="clip_grad_norm_")
def clipped_after_the_update(broken, folder):
    loop(update=in_order("backward", *["clip", "step"][:: -1 if broken else 1], "zero_grad"))


@fault("weights-not-updated", fix="optimizer.step()")
def gradient_cleared_and_never_used(broken, folder):
    loop(update=in_order("backward", *["step"] * (not broken), "zero_grad"))


@fault("gradient-mismatch", fix="once")
def stepped_twice(broken, folder):
    loop(update=in_order("backward", *["step"] * (1 + broken), "zero_grad"))


@fault("gradient-mismatch", fix="every batch")
def only_the_last_batch_gets_a_backward_pass(broken, folder):
    def loss(model, batch):
        with torch.set_grad_enabled(broken):
            model(**collate(rows(2, seed=1)))
        return model(**batch).loss

    loop(loss=loss)


@fault("weights-not-updated", fix="ModuleList")
def layers_in_a_plain_list(broken, folder):
    model, layer = tiny.model(), torch.nn.Linear(32, 32)
    model.extra = [layer] if broken else torch.nn.ModuleList([layer])
    model.model.norm.register_forward_hook(lambda norm, inputs, hidden: layer(hidden))
    loop(model)


def in_epochs(rates, remade=True, rewound=False):
    model, data = tiny.model(), rows(12)
    start = copy.deepcopy(model.state_dict())
    once = torch.optim.AdamW(model.parameters())
    for rate in rates:
        if rewound:
            model.load_state_dict(start)
        loop(model, data, steps=3, lr=rate, optimizer=torch.optim.AdamW if remade else once)


@fault("optimizer-state-lost", fix="epochs")
def optimiser_remade_at_each_epoch(broken, folder):
    in_epochs([1e-3] * 3, remade=broken)
