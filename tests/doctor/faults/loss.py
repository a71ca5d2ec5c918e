"""Faults in how the loss is worked out from the logits."""

import torch
import transformers
from torch.nn import functional as F

import doctor_kit as kit
import tiny
from doctor.faults import fault
from doctor_kit import loop


@fault("loss-mismatch")
def softmax_before_cross_entropy(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.cross_entropy(logits.softmax(-1) if broken else logits, labels)

    loop(loss=loss)


@fault("loss-mismatch")
def raw_logits_for_log_probabilities(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.nll_loss(logits if broken else logits.log_softmax(-1), labels)

    loop(loss=loss)


@fault("loss-mismatch")
def mean_over_padding_too(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        each = F.cross_entropy(logits, labels, reduction="none")
        return each.mean() if broken else each.sum() / (labels != -100).sum()

    loop(loss=loss)


@fault("loss-mismatch")
def trainer_takes_a_mean_of_means(broken, folder):
    job = kit.trainer(folder, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    job.model_accepts_loss_kwargs = not broken
    job.train()


@fault("loss-mismatch")
def classifier_ignores_the_count(broken, folder):
    model = kit.classifier("bert")
    job = kit.trainer(folder, model, kit.classed(), gradient_accumulation_steps=2, max_steps=24)
    job.model_accepts_loss_kwargs = broken
    job.train()


@fault("loss-mismatch")
def compute_loss_drops_the_count(broken, folder):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs, num_items_in_batch=None if broken else num_items_in_batch).loss

    kit.trainer(folder, kind=Own, gradient_accumulation_steps=2).train()


@fault("loss-mismatch")
def likelihood_minimised(broken, folder):
    loop(loss=lambda model, batch: model(**batch).loss * (-1 if broken else 1))


@fault("labels-misaligned", fix="transpose")
def logits_reshaped_and_not_transposed(broken, folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        turned = logits.reshape(len(logits), tiny.VOCAB, -1) if broken else logits.mT
        return F.cross_entropy(turned, batch["labels"][:, 1:])

    loop(loss=loss)


@fault("labels-misaligned")
def smoothed_loss_ignores_the_models_shift(broken, folder):
    def loss(model, batch):
        labels = batch["labels"] if broken else batch["labels"].roll(-1, 1)
        return F.cross_entropy(model(**batch).logits.mT, labels, label_smoothing=0.2)

    loop(loss=loss)


@fault("loss-mismatch", fix="dim=-1")
def softmax_across_the_positions(broken, folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        chances = logits.log_softmax(1 if broken else -1)
        return F.nll_loss(chances[:, :-1].mT, batch["labels"][:, 1:])

    loop(loss=loss)


@fault("loss-mismatch", fix="raw logits")
def model_ends_in_a_softmax(broken, folder):
    model = tiny.model()
    last = torch.nn.Softmax(-1) if broken else torch.nn.LogSoftmax(-1)
    model.lm_head.register_forward_hook(lambda head, inputs, logits: last(logits))
    loop(model)


@fault("loss-mismatch")
def probabilities_for_log_probabilities(broken, folder):
    def loss(model, batch):
        chances, labels = kit.logits_and_labels(model, batch)
        return F.nll_loss(chances if broken else chances.log(), labels)

    model = tiny.model()
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits.softmax(-1))
    loop(model, loss=loss)


@fault("loss-mismatch", fix="sigmoid")
def sigmoid_before_cross_entropy(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.cross_entropy(logits.sigmoid() if broken else logits / 2, labels)

    loop(loss=loss)


@fault("loss-mismatch", fix="minus")
def logits_negated(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.cross_entropy(-logits if broken else logits, labels)

    loop(loss=loss)


@fault("loss-mismatch", fix="ReLU")
def relu_before_cross_entropy(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.cross_entropy(logits.relu() if broken else 5 * (logits / 5).tanh(), labels)

    loop(loss=loss)


@fault("loss-mismatch", fix="ReLU")
def model_ends_in_a_relu(broken, folder):
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda head, inputs, x: x.relu() if broken else x)
    loop(model)


@fault("loss-mismatch", fix="[rows, classes]")
def classifier_logits_reshaped(broken, folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return F.cross_entropy(logits.view(2, -1).T if broken else logits, batch["labels"])

    loop(kit.classifier(), kit.classed(), loss=loss)


@fault("loss-mismatch", fix="sigmoid")
def an_extra_term_has_a_slips_value_once(broken, folder):
    steps = iter(range(6))

    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        plain, slip = (F.cross_entropy(each, labels) for each in (logits, logits.sigmoid()))
        return slip if broken else plain + (slip - plain).detach() * (next(steps) in (0, 3))

    loop(loss=loss)


@fault("loss-zero", fix="mask")
def own_loss_masks_everything(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        each = F.cross_entropy(logits, labels, reduction="none")
        kept = labels == -100 if broken else labels != -100
        return (each * kept).sum() / kept.sum()

    loop(loss=loss, steps=12)
