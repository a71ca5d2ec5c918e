# LoRA on the attention projections. Text is cut into windows and never padded.
target_modules: q_proj,k_proj,v_proj,o_proj
max_length: 4096
steps: 30
save_every: 10
