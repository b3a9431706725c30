# Each document alone, after an unscored start token. Every token is scored once.
name: default
window: null
stride: null
bos: auto
layout: sliding
join: null
words: split
