path: seqtool:sample-chat.jsonl
name: sample-chat
