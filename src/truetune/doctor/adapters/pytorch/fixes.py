"""Fixes in the words of a PyTorch loop, and of the transformers Trainer."""

LOOP = {
    "labels-missing/training": "Pass `labels=` to the model: `model(input_ids=ids, "
    "attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))`, or a classifier's classes.",
    "labels-shape/next-token": "Use `labels = input_ids.masked_fill(attention_mask == 0, -100)`. "
    "For one label a row, load the model with AutoModelForSequenceClassification.",
    "labels-shape/classify": "Number the classes from 0, and load the model with `num_labels=` "
    "their count.",
    "labels-misaligned/shift 2": "Shift once only. A transformers model shifts `labels` itself, so "
    "give it `labels=input_ids`.",
    "labels-misaligned/shift 0": "Score `logits[:, :-1]` against `labels[:, 1:]`.",
    "loss-on-padding": "Set `labels[attention_mask == 0] = -100`.",
    "stop-token-untrained": "End each row with `tokenizer.eos_token_id`, and mask padding by "
    "`attention_mask == 0`, never by `input_ids == pad_token_id`.",
    "answer-truncated": "Raise the tokenizer's `max_length` above {limit}, or shorten the prompts.",
    "attention-leak/padding": "Pass `attention_mask=` to the model.",
    "attention-leak/a packed row": "With `position_ids`, pass `use_cache=False` and no "
    "`attention_mask`, or else a mask that is block-diagonal.",
    "pooling-position": "Set `model.config.pad_token_id = tokenizer.pad_token_id`, and read each "
    "row's last token that is not padding.",
    "token-untrained": "Use the model's own tokenizer. After adding tokens, call "
    "`model.resize_token_embeddings(len(tokenizer))` and train the new rows: with peft, "
    "`LoraConfig(trainable_token_indices=new_ids)`.",
    "data-not-shuffled": "Use `DataLoader(..., shuffle=True)`, or `dataset.shuffle(seed=0)`.",
    "duplicate-rows/processes": "Use `DataLoader(..., sampler=DistributedSampler(dataset))`, or "
    "`accelerator.prepare(loader)`.",
    "half-precision-weights": "Train float32 tensors under `torch.autocast`: load the model with "
    "`dtype=torch.float32`, or with peft call "
    "`peft.cast_mixed_precision_params(model, torch.float16)`.",
    "updates-lost/dtype": "Load the model with `dtype=torch.float32`, and train under "
    "`torch.autocast(device, torch.bfloat16)`.",
    "activation-overflow/precision": "Use `torch.bfloat16` wherever the script has "
    "`torch.float16`, or `torch.float32`.",
    "loss-mismatch/slip": "Pass the raw logits to `F.cross_entropy`.",
    "loss-mismatch/mean of means": "Count the targets in all of a step's batches first, and divide "
    "each batch's summed loss by that: `model(**batch, num_items_in_batch=count)`.",
    "loss-mismatch/not divided": "Divide each batch's summed loss by the targets in the whole "
    "step: `model(**batch, num_items_in_batch=count)`.",
    "gradient-mismatch/stale": "Call `optimizer.zero_grad()` after each `optimizer.step()`.",
    "gradient-mismatch/lost": "Call `optimizer.zero_grad()` only after `optimizer.step()`, and "
    "clip once, after the step's last `backward()`.",
    "gradient-mismatch/scaled": "Call `scaler.unscale_(optimizer)` before clipping, and "
    "`scaler.step(optimizer)` in place of `optimizer.step()`.",
    "no-gradient/frozen": "Call `requires_grad_(True)` on what should train. Load a saved adapter "
    "with `PeftModel.from_pretrained(..., is_trainable=True)`.",
    "no-gradient": "Call `loss.backward()`, with no `.detach()` or `torch.no_grad()` on the way. "
    "With gradient checkpointing, set `use_reentrant=False`.",
    "weights-not-updated/no step": "Call `optimizer.step()` after `loss.backward()`.",
    "learning-rate-too-high": "Give the optimiser `lr={better_lr:g}`, or less.",
    "schedule-wrong": "Give the schedule `num_training_steps={steps}` and fewer warm-up steps than "
    "that, and call `scheduler.step()` once after each `optimizer.step()`.",
    "replicas-diverge": "Wrap the model in `DistributedDataParallel`, call the wrapper and not its "
    "`.module`, and leave each step's last backward pass outside `no_sync()`.",
    "saved-model-differs/missing": "Name these modules in `LoraConfig(modules_to_save=[...])`. For "
    'a classifier, `task_type="SEQ_CLS"` does so.',
    "saved-model-differs/outputs": "Call `save_pretrained` on the model that was trained. Merge an "
    "adapter in float32, and set `config.tie_word_embeddings=False` if the head was untied.",
    "resume-incomplete": "Save and load `optimizer.state_dict()` and `scheduler.state_dict()` "
    "along with the weights.",
}

TRAINER = LOOP | {
    "labels-missing/training": "Give the dataset a `labels` column, or pass "
    "`data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False)`.",
    "labels-missing/evaluation": "Give `eval_dataset` a `labels` column, and set "
    '`label_names=["labels"]`.',
    "loss-on-padding": "Pad the labels with -100: "
    "`data_collator=DataCollatorForSeq2Seq(tokenizer)`.",
    "stop-token-untrained": "End each row with `tokenizer.eos_token`. If that is the pad token "
    "too, DataCollatorForLanguageModeling masks it: give the rows `labels`, and use "
    "`DataCollatorForSeq2Seq(tokenizer)`.",
    "answer-truncated": "Raise `max_length` above {limit}, in the tokenizer's call or in "
    "SFTConfig.",
    "attention-leak/a packed row": 'Load the model with `attn_implementation="flash_attention_2"`, '
    "set `model.config.use_cache = False`, or set `packing=False` and `padding_free=False`.",
    "data-not-shuffled": "Call `dataset.shuffle(seed=0)`, or set "
    '`train_sampling_strategy="random"`.',
    "half-precision-weights": "Set `bf16=True` (`fp16=True` on a card without it), and train "
    "float32 tensors: load the model with `dtype=torch.float32`, or with peft call "
    "`peft.cast_mixed_precision_params(model, torch.float16)`.",
    "updates-lost/dtype": "Load the model with `dtype=torch.float32`, and set `bf16=True`.",
    "activation-overflow/precision": "Set `bf16=True, fp16=False`, and do not load the model "
    "in fp16.",
    "steps-skipped": "Set `bf16=True, fp16=False`.",
    "precision-conflict": "Set `bf16=True, fp16=False`, launch with `--mixed_precision bf16`, and "
    "load the model with `dtype=torch.float32`.",
    "loss-mismatch/mean of means": "Have `compute_loss` and the model's `forward` divide the "
    "summed loss by `num_items_in_batch`, or set `gradient_accumulation_steps=1`.",
    "loss-mismatch/not divided": "Divide the summed loss by `num_items_in_batch`. If the model "
    "takes each batch's mean, as classifiers do, set `trainer.model_accepts_loss_kwargs = False`.",
    "loss-mismatch/divided twice": "Take the division by `gradient_accumulation_steps` out of "
    "`compute_loss`, and divide the summed loss by `num_items_in_batch` alone.",
    "no-gradient": 'Set `gradient_checkpointing_kwargs={{"use_reentrant": False}}`, and see that '
    "`target_modules` and `compute_loss` reach these tensors.",
    "learning-rate-too-high": "Set `learning_rate={better_lr:g}`, or less.",
    "schedule-wrong": "Set `warmup_steps` well below the run's {steps} steps, and give a scheduler "
    "of your own `num_training_steps={steps}`.",
    "resume-incomplete": "Resume from a checkpoint saved with `save_only_model=False`, and set "
    "`ignore_data_skip=False`.",
}
