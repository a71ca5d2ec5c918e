# A classifier. A function that is too long keeps its start and its end.
rank: 8
max_length: 1536
overlong: truncate
keep: both
eval: 0.2
