path: seqtool:sample-pairs.jsonl
name: sample-pairs
