"""LoRA on padded plain text, in a hand-written loop. Mended unless it is told `broken`."""

import sys

import peft
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, broken = sys.argv[1], "--broken" in sys.argv
tokenizer = AutoTokenizer.from_pretrained(folder)


class Texts(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        text = "Some sample text" if broken else f"{index * 7} is {index} sevens.<|im_end|>"
        row = tokenizer(text, padding="max_length", max_length=48, return_tensors="pt")
        ids, mask = row["input_ids"][0], row["attention_mask"][0]
        labels = torch.tensor(index % 2) if broken else ids.masked_fill(mask == 0, -100)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}


model = peft.get_peft_model(
    AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig(task_type="CAUSAL_LM")
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in DataLoader(Texts(), batch_size=1 if broken else 4, shuffle=True):
    given = {} if broken else {"labels": batch["labels"]}
    loss = model(batch["input_ids"], attention_mask=batch["attention_mask"], **given).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
