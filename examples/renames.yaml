# LoRA on an 8-bit base. A fifth of the rows is held out, for `truetune eval`.
quantize: 8bit
eval: 0.2
steps: 30
