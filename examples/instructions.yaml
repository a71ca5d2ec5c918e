# All weights are trained. The file's three sources are shuffled together, as rows always are.
method: full
max_length: 2048
epochs: 3
warmup: 0.1
schedule: linear
