# A short run needs a high rate.
steps: 50
batch_size: 8
lr: 0.001
