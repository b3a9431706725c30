# lm-eval's rolling log-likelihood: each document alone; the last window is full length.
name: lm_eval
window: null
stride: null
bos: prefix
layout: rolling
join: null
words: regex
